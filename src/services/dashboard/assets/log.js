// The panel that shows a log: one attempt of a job, or one task of a pipeline.

const LOG_POLL_MS = 250;
/** How much of a log's end is fetched. "Load earlier" multiplies this and the lines that are kept. */
const LOG_BYTES = 1 << 20;
const LOG_GROWTH = 4;
const LOG_MOST_ROOM = 64;
/** How much may come in below a reader who has scrolled up, before the panel waits for them. */
const LOG_UNREAD_BYTES = 1 << 16;

/**
 * @typedef {object} LogSource
 * @property {string} key
 * @property {string} title
 * @property {string} job
 * @property {number} [attempt]
 * @property {number} from
 * @property {number} [to]
 * @property {boolean} isOver
 */

/** Stays at the log's end, unless the reader has scrolled away. */
class LogPanel {
  screen = el("div.log", { tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Output" });
  status = el("span.muted");
  choice = select("Part of the log", []);
  earlier = el("button", { hidden: true }, "Load earlier");
  toEnd = el("button", { hidden: true }, "Jump to the end");
  download = el("button", {}, "Download");
  element = card("Log", [this.choice, this.earlier, this.toEnd, this.download, this.status], this.screen);
  terminal = new Terminal();
  /** @type {?LogSource} */
  source = null;
  /** What is shown lies between these offsets. `end` is null until the first answer. */
  start = 0;
  end = null;
  room = 1;
  isFollowing = true;
  isComplete = false;
  /** Where the screen was last known to be scrolled to. */
  top = 0;
  unread = 0;
  problem = "";
  round = new AbortController();

  /** @param {(key: string) => void} choose */
  constructor(choose) {
    this.choice.addEventListener("change", () => choose(this.choice.value));
    this.toEnd.addEventListener("click", () => {
      this.screen.scrollTop = this.screen.scrollHeight;
      this.screen.focus();
    });
    this.earlier.addEventListener("click", () => {
      this.room *= LOG_GROWTH;
      this.restart();
    });
    this.download.addEventListener("click", () => this.save());
    this.screen.addEventListener("scroll", () => this.notePlace());
  }

  /**
   * @param {LogSource[]} sources
   * @param {LogSource} source The one to show.
   */
  show(sources, source) {
    patch(this.choice, sources.map(({ key, title }) => el("option", { value: key, "data-key": key }, title)));
    Object.assign(this.choice, { value: source.key, hidden: sources.length < 2 });
    const isAnother = source.key !== this.source?.key || source.from !== this.source.from || this.end > (source.to ?? Infinity);
    this.source = source;
    if (!isAnother) return;
    [this.room, this.isFollowing] = [1, true];
    this.restart();
  }

  close() {
    this.round.abort();
  }

  /** The smallest step up ends the following, however often the log is drawn again. */
  notePlace() {
    const { scrollTop, scrollHeight, clientHeight } = this.screen;
    if (scrollHeight - scrollTop - clientHeight < 1.5) [this.isFollowing, this.unread] = [true, 0];
    else if (scrollTop < this.top) this.isFollowing = false;
    this.top = scrollTop;
    this.toEnd.hidden = this.isFollowing;
  }

  async restart() {
    this.close();
    const { signal } = (this.round = new AbortController());
    [this.end, this.isComplete, this.unread] = [null, false, 0];
    while (!signal.aborted && !this.isComplete) {
      if (!document.hidden && this.unread < LOG_UNREAD_BYTES) {
        try {
          await this.fetchMore(signal);
          this.problem = "";
        } catch (error) {
          if (signal.aborted) return;
          this.problem = explain(error);
        }
        this.describe();
      }
      await new Promise((resolve) => setTimeout(resolve, this.problem ? 4 * LOG_POLL_MS : LOG_POLL_MS));
    }
  }

  /** @param {AbortSignal} signal */
  async fetchMore(signal) {
    const { job, from, to, isOver } = this.source;
    const query = { from: this.end ?? from, to, most: this.room * LOG_BYTES };
    const response = await request(`jobs/${job}/log/part`, query, { signal });
    const bytes = new Uint8Array(await response.arrayBuffer());
    signal.throwIfAborted();
    const start = Number(response.headers.get("log-start"));
    this.notePlace();
    if (this.end != null && !this.isFollowing) {
      this.unread += bytes.length;
      if (this.unread >= LOG_UNREAD_BYTES) return;
    }
    const { screen } = this;
    const [isAfresh, fromBottom] = [start !== this.end, screen.scrollHeight - screen.scrollTop];
    // What is left of a line whose start is cut off would mislead.
    const cut = isAfresh && start > from ? bytes.findIndex((byte) => byte === 10 || byte === 13) + 1 : 0;
    if (isAfresh) {
      [this.terminal, this.start] = [new Terminal(), start];
      screen.replaceChildren();
    }
    [this.end, this.isComplete] = [start + bytes.length, isOver];
    if (!isAfresh && bytes.length === 0 && !isOver) return;
    // No line is dropped from under a reader.
    this.terminal.room = this.isFollowing || isAfresh ? this.room : Infinity;
    this.terminal.write(bytes.subarray(cut));
    if (isOver) this.terminal.write();
    this.terminal.draw(screen);
    if (this.isFollowing) screen.scrollTop = screen.scrollHeight;
    else if (isAfresh) screen.scrollTop = screen.scrollHeight - fromBottom;
    this.top = screen.scrollTop;
  }

  describe() {
    const isCut = this.end != null && (this.start > this.source.from || this.terminal.hasDropped);
    const waits = this.unread >= LOG_UNREAD_BYTES && "Paused while you read";
    const ended = this.isComplete && (isCut ? "Ended" : "Complete");
    this.earlier.hidden = !isCut || this.room >= LOG_MOST_ROOM;
    patch(this.status, this.problem || waits || ended || "Following", isCut && " · only the end is shown");
  }

  /** A plain link would put the token in the browser's list of downloads. */
  async save() {
    const { job, attempt } = this.source;
    this.download.disabled = true;
    try {
      const href = URL.createObjectURL(await (await request(`jobs/${job}/log`, { attempt, follow: false })).blob());
      el("a", { href, download: `job-${job}${attempt ? `-attempt-${attempt}` : ""}.log` }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    } catch (error) {
      patch(this.status, explain(error));
    }
    this.download.disabled = false;
  }
}

/**
 * @param {object} job
 * @param {object[]} members
 * @returns {LogSource[]} The one that matters most is last.
 */
function logSources(job, members) {
  const isOver = ({ state }) => FINAL.includes(state);
  if (job.kind !== "single") {
    const weight = (task) => (tone(task.state) === "bad") + !isOver(task);
    return members
      .filter((task) => task.started_at)
      .sort((one, other) => weight(one) - weight(other))
      .map((task) => ({ key: reference(task), title: task.name ?? reference(task), job: reference(task), from: 0, isOver: isOver(task) }));
  }
  const begun = job.attempts.map((attempt, index) => ({ ...attempt, number: index + 1 })).filter((it) => it.log_offset != null);
  return begun.map((attempt, index) => ({
    key: `${attempt.number}`,
    title: `Attempt ${attempt.number}`,
    job: reference(job),
    attempt: job.attempts.length > 1 ? attempt.number : undefined,
    from: attempt.log_offset,
    to: begun[index + 1]?.log_offset,
    // Only once the next has begun is it known where one ends.
    isOver: isOver(job) || index + 1 < begun.length,
  }));
}
