// The overview, a job's page, and the loop that keeps whichever is shown up to date.

const POLL_MS = 1000;
const PATIENCE_MS = 15_000;
const TYPING_MS = 200;
const MOST_ROWS = 200;
const UNFINISHED = ["pending", "setting_up", "running", "cancelling"];
const FINAL = ["succeeded", "failed", "failed_setup", "timed_out", "cancelled", "skipped", "lost"];

/**
 * @typedef {(path: string, query?: object) => Promise<any>} Get
 * @typedef {object} View
 * @property {HTMLElement} element
 * @property {(get: Get, overview: object, query: URLSearchParams) => Promise<void>} refresh
 * @property {(query: URLSearchParams) => void} [enter] Sets the controls from the address.
 * @property {() => void} [leave]
 */

/** @returns {{path: string, query: URLSearchParams}} What the address's hash says. */
function route() {
  const [, path, query] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  return { path: path || "/", query: new URLSearchParams(query) };
}

/**
 * @param {Record<string, string>} changes An empty value removes its name.
 * @returns {string} The present hash, with a changed query.
 */
function hashWith(changes) {
  const { path, query } = route();
  for (const [name, value] of Object.entries(changes)) value ? query.set(name, value) : query.delete(name);
  return `#${path}${String(query) && "?"}${query}`;
}

/** @type {(query: URLSearchParams) => string[]} The cursor of each page after the first, up to the one shown. */
const cursors = (query) => query.get("pages")?.match(/\d+/g) ?? [];

/**
 * @param {string[]} pages
 * @param {?number} next
 * @param {[back: string, on: string]} names
 * @returns {Child}
 */
function pager(pages, next, [back, on]) {
  const link = (text, to) => el("a.button", { href: to && hashWith({ pages: to.join("-") }) }, text);
  const links = [link(back, pages.length > 0 && pages.slice(0, -1)), link(on, next != null && [...pages, next])];
  const place = el("span.muted", {}, `Page ${pages.length + 1}`);
  return (pages.length > 0 || next != null) && el("nav.pager", { "aria-label": "Pages" }, place, links);
}

/**
 * @param {Record<string, number>} counts How many members stand where.
 * @returns {HTMLElement}
 */
function progress(counts) {
  const states = ["succeeded", "failed", "cancelled", "skipped", "running", "pending"].filter((state) => counts[state]);
  const total = states.reduce((sum, state) => sum + counts[state], 0);
  const done = total - counts.pending - counts.running;
  const part = (state) => el(`i.${tone(state)}`, { style: { width: percent(counts[state] / total) } });
  const meter = { role: "progressbar", "aria-label": "Finished", "aria-valuenow": done, "aria-valuemax": total };
  return el(
    "div.progress",
    { title: states.map((state) => `${number(counts[state])} ${state}`).join(", ") },
    el("div.meter", meter, states.filter((state) => state !== "pending").map(part)),
    el("span", {}, `${number(done)} / ${number(total)}`, counts.failed > 0 && `, ${number(counts.failed)} failed`),
  );
}

/** @type {(values?: Record<string, string>) => string} */
const valuesText = (values) => Object.entries(values ?? {}).map(([name, value]) => `${name}=${value}`).join(" ");

/**
 * @param {object[]} jobs Summaries.
 * @param {boolean} [isShared]
 * @returns {HTMLElement}
 */
function jobTable(jobs, isShared) {
  const command = (job) => valuesText(job.values) || job.command;
  const what = (job) => [job.name && el("b", {}, job.name), job.name && " ", el("code.muted", {}, command(job))];
  const why = (job) => [job.members && progress(job.members), el("div.clip.muted", { title: job.reason }, job.reason)];
  const rows = table(jobs, reference, [
    ["Job", ".tight", (job) => jobLink(reference(job))],
    ...(isShared ? [["User", ".tight", (job) => job.user]] : []),
    ["State", ".tight", (job) => badge(job.state)],
    ["Name and command", ".fill", (job) => el("div.clip", { title: command(job) }, what(job))],
    ["Details", ".details", why],
    ["GPUs", ".tight.wide", (job) => el("div.clip.short", {}, job.gpus.join(", "))],
    ["Submitted", ".number.wide", (job) => relative(job.submitted_at)],
    ["Time", ".number.wide", elapsed],
  ]);
  rows.className = "jobs";
  return rows;
}

/** @returns {HTMLSelectElement} */
function stateChoice() {
  const states = ["unfinished", "unsuccessful", ...UNFINISHED, ...FINAL];
  const choice = select("State", [["", "All states"], ...states.map((name) => [name, words(name)])]);
  choice.addEventListener("change", () => location.replace(hashWith({ state: choice.value, pages: "" })));
  return choice;
}

/** @type {(choice: HTMLSelectElement, value: ?string) => void} */
const choose = (choice, value) => (choice.value = [...choice.options].some((it) => it.value === value) ? value : "");

/** @type {(title: string, value: Child, ...rest: Child[]) => HTMLElement} */
const tile = (title, value, ...rest) =>
  el("section.card.tile", { "aria-label": title }, el("h2", {}, title), el("p.value", {}, value), rest);

/**
 * @param {object} info
 * @returns {Child}
 */
function tiles({ capacity, load, autostop }) {
  const remark = (text) => el("p.muted", {}, text);
  const resource = (title, free, all, format) => {
    if (!all) return tile(title, "None");
    const used = el("i.busy", { style: { width: percent(Math.max(0, 1 - free / all)) } });
    return tile(title, [format(free), el("small", {}, ` free of ${format(all)}`)], el("div.meter", {}, used));
  };
  const stop = () => {
    if (autostop.stopping) return ["Stopping", remark("Submits are refused")];
    if (!autostop.rule) return ["Off"];
    const idle = duration(autostop.rule.idle_seconds);
    if (autostop.stops_in_seconds == null) {
      return [`After ${idle} idle`, autostop.kept_awake_by && remark(`Awake for ${autostop.kept_awake_by}`)];
    }
    const left = el("span", { role: "timer" }, duration(Math.ceil(autostop.stops_in_seconds), 3));
    return [left, remark(`until the machine ${autostop.rule.down ? "is deleted" : "stops"}`)];
  };
  return [
    tile("Queue", [number(load.running), el("small", {}, " running")], remark(`${number(load.waiting)} waiting`)),
    resource("CPUs", load.free_cpus, capacity.cpus, number),
    resource("Memory", load.free_memory, capacity.memory, size),
    resource("GPUs", load.free_gpus, capacity.gpus.length, number),
    tile("Autostop", ...stop()),
  ];
}

/**
 * @param {object} info
 * @returns {Child}
 */
function notices({ load, autostop, notices }) {
  const notice = (kind, text) => el(`p.notice.${kind}`, {}, text);
  return [
    load.storage_problem && notice("bad", `The store cannot be written: ${load.storage_problem}`),
    autostop.last_error && notice("bad", `The last autostop failed: ${autostop.last_error}`),
    load.paused && notice("warn", "The queue is paused: no job starts until headlet resume."),
    load.pause_at && notice("warn", ["The queue pauses ", relative(load.pause_at), ": jobs that could run past that wait."]),
    notices.map((text) => notice("warn", text)),
  ];
}

/**
 * @param {object[]} gpus Each one's use.
 * @returns {Child}
 */
function gpuCard(gpus) {
  const holder = ({ job, user, is_idle }) =>
    el("div", {}, jobLink(job), user && ` of ${user}`, is_idle && el("b", {}, " holds it idle"));
  const stranger = ({ pid, user, command, job }) =>
    el("div", {}, job && [jobLink(job), ", which does not hold it: "], `pid ${pid}`, command && ` (${command} of ${user})`);
  const users = (gpu) => [gpu.fault && el("b", {}, gpu.fault), gpu.holders.map(holder), gpu.strangers.map(stranger)];
  const isFree = (gpu) => !gpu.fault && gpu.holders.length + gpu.strangers.length === 0;
  const rows = table(gpus, (gpu) => gpu.id, [
    ["GPU", ".tight", (gpu) => el("div.clip.short", { title: gpu.id }, gpu.id)],
    ["Used by", ".fill", (gpu) => (isFree(gpu) ? el("span.muted", {}, "free") : users(gpu))],
    ["Load", ".number", (gpu) => gpu.load != null && `${gpu.load}%`],
    ["Memory", ".number", (gpu) => gpu.memory_used != null && size(gpu.memory_used)],
  ]);
  // Without a driver, the timeline already shows all that is known.
  return gpus.some((gpu) => gpu.fault || gpu.memory_used != null) && card("GPU use", null, rows);
}

/**
 * @param {object} service
 * @returns {HTMLElement}
 */
function serviceCard(service) {
  const isPool = service.kind === "pool";
  const use = ({ used_by, port }) => (used_by ? ["running job ", jobLink(used_by)] : port && `port ${port}`);
  const summary = [
    badge(service.state),
    el("span.muted", {}, `${service.ready} of ${service.target} ready`),
    service.endpoint && el("code", {}, service.endpoint),
  ];
  const replicas = table(service.replicas.slice(-MOST_ROWS), (replica) => replica.id, [
    [isPool ? "Worker" : "Replica", ".tight", (replica) => replica.id],
    ["State", ".tight", (replica) => badge(replica.state)],
    ["Job", ".tight", (replica) => replica.job != null && jobLink(replica.job)],
    ["Details", ".fill.muted", (replica) => replica.reason ?? use(replica)],
    ["Version", ".number.wide", (replica) => replica.version],
    ["Launched", ".number.wide", (replica) => relative(replica.launched_at)],
  ]);
  const reason = service.reason && el("p.notice.warn", {}, service.reason);
  const title = `${isPool ? "Pool" : "Service"} ${service.name}`;
  return card(title, summary, reason, service.replicas.length > 0 && replicas);
}

/** @returns {View} */
function overviewView() {
  const [alerts, figures, services, jobs] = [el("div.stack"), el("div.tiles"), el("div.stack"), el("div")];
  const timeline = new Timeline();
  const state = stateChoice();
  const search = el("input", { type: "search", placeholder: "Name, command or id", "aria-label": "Search" });
  const change = (changes) => location.replace(hashWith(changes));
  let typing;
  timeline.window.addEventListener("change", () => change({ window: timeline.window.value }));
  search.addEventListener("input", () => {
    clearTimeout(typing);
    typing = setTimeout(() => search.isConnected && change({ text: search.value, pages: "" }), TYPING_MS);
  });
  // A crowded timeline costs the agent thousands of records, so it is asked for less often.
  let drawn = { seconds: 0, until: 0 };
  return {
    element: el("div.stack", {}, alerts, figures, timeline.element, services, card("Jobs", [search, state], jobs)),
    enter(query) {
      document.title = "headlet";
      choose(state, query.get("state"));
      const chosen = WINDOWS.find(({ seconds }) => seconds === Number(query.get("window")));
      timeline.window.value = chosen?.seconds ?? USUAL_WINDOW;
      if (document.activeElement !== search) search.value = query.get("text") ?? "";
    },
    async refresh(get, overview, query) {
      patch(alerts, notices(overview.info));
      patch(figures, tiles(overview.info));
      patch(services, gpuCard(overview.info.gpu_use), overview.services.map(serviceCard));
      const [pages, text, seconds] = [cursors(query), query.get("text")?.trim(), Number(timeline.window.value)];
      const found = await get("jobs", { state: state.value, text, before: pages.at(-1) });
      const isNarrowed = state.value || text || pages.length > 0;
      const none = found.next != null ? "None match so far; older jobs may." : "No jobs match.";
      const empty = el("p.empty", {}, isNarrowed ? none : "No jobs yet. Try: headlet run -c 'echo hello'");
      const rows = found.jobs.length ? jobTable(found.jobs, overview.info.caller != null) : empty;
      patch(jobs, rows, pager(pages, found.next, ["Newer", "Older"]));
      if (seconds === drawn.seconds && performance.now() < drawn.until) return;
      const answer = await get("timeline", { seconds });
      timeline.draw(answer, seconds, overview.info.capacity);
      drawn = { seconds, until: performance.now() + 2 * answer.bars.length };
    },
  };
}

/**
 * @param {object} job
 * @returns {HTMLElement}
 */
function facts(job) {
  const { cpus, memory, gpus } = job.resources;
  const reserved = [counted(cpus, "CPU"), memory && size(memory), gpus && `${gpus} GPU${gpus === "1" ? "" : "s"}`];
  const { cpu_seconds, peak_memory } = job.usage;
  const all = [
    ["User", job.user],
    ["Values", valuesText(job.values)],
    ["Rerun of", job.rerun_of && jobLink(job.rerun_of)],
    ["Submitted", relative(job.submitted_at)],
    ["Started", relative(job.started_at)],
    ["Changes", job.changes?.map(({ kind, user, at }) => el("div", {}, `${words(kind)} by ${user}, `, relative(at)))],
    ["Ended", relative(job.ended_at)],
    ["Time", elapsed(job)],
    ["Time limit", job.timeout_seconds && duration(job.timeout_seconds)],
    ["Next attempt", relative(job.retry_at)],
    ["Exit code", job.exit_code != null && `${job.exit_code}${job.signal ? ` (signal ${job.signal})` : ""}`],
    ["Reserves", reserved.filter(Boolean).join(", ") + (job.nodes > 1 ? ` on each of ${job.nodes} nodes` : "")],
    ["GPUs", job.gpus.join(", ")],
    ["Priority", job.priority !== 0 && `${job.priority}`],
    ["Used", peak_memory > 0 && `${cpu_seconds.toFixed(1)}s of CPU, ${size(peak_memory)} at most`],
    ["Warning", job.warnings?.join("; ")],
    ["Survived KILL", job.survivors.join(", ")],
    ["Directory", pathText(job.cwd)],
    ["Snapshot", job.snapshot && pathText(job.snapshot)],
    ...Object.entries(job.labels),
  ];
  const fact = ([name, value]) => value && el("div", { "data-key": name }, el("dt", {}, name), el("dd", {}, value));
  const command = job.command && el("pre", {}, job.command);
  const content = [command, job.members && progress(job.members), el("dl", {}, all.map(fact))];
  return el("section.card.facts", { "aria-label": "Details", "data-key": "Details" }, content);
}

/**
 * @param {{job: object, processes: object[]}} answer
 * @returns {Child}
 */
function jobTables({ job, processes }) {
  const list = (title, all, shown, key, columns) => {
    const note = shown.length < all.length && el("span.muted", {}, `${shown.length} of ${number(all.length)}`);
    return all.length > 0 && card(title, note, table(shown, key, columns));
  };
  const attempts = job.attempts.map((attempt, index) => ({ ...attempt, ordinal: index + 1 }));
  const branch = ({ depth, command }) =>
    el("code.branch", { style: { marginLeft: `${Math.min(depth, 12) * 2}ch` } }, depth > 0 && "└ ", command);
  return [
    gpuCard(job.gpu_use ?? []),
    list("Processes", processes, processes.slice(0, MOST_ROWS), (process) => process.pid, [
      ["PID", ".tight", (process) => process.pid],
      ["Command", ".fill", branch],
      ["CPU time", ".number.wide", (process) => `${process.cpu_seconds.toFixed(1)}s`],
      ["Memory", ".number", (process) => size(process.memory)],
    ]),
    list("Ranks", job.ranks, job.ranks.slice(0, MOST_ROWS), (rank) => rank.rank, [
      ["Rank", ".tight", (rank) => rank.rank],
      ["Node", ".fill", (rank) => rank.address],
      ["GPUs", ".tight", (rank) => rank.gpus.join(", ")],
      ["Exit code", ".number", (rank) => rank.exit_code],
    ]),
    list("Attempts", attempts, attempts.slice(-MOST_ROWS), (attempt) => attempt.ordinal, [
      ["Attempt", ".tight", ({ ordinal }) => el("a", { href: hashWith({ log: `${ordinal}` }) }, ordinal)],
      ["State", ".tight", (attempt) => badge(attempt.state)],
      ["Details", ".fill.muted", (attempt) => attempt.reason],
      ["Exit code", ".number", (attempt) => attempt.exit_code],
      ["GPUs", ".tight.wide", (attempt) => attempt.gpus.join(", ")],
      ["Started", ".number.wide", (attempt) => relative(attempt.started_at)],
      ["Time", ".number.wide", elapsed],
    ]),
  ];
}

/**
 * @param {string} job
 * @returns {{button: HTMLElement, dialog: HTMLDialogElement, subject: HTMLElement}}
 */
function cancelControl(job) {
  const button = el("button.danger", { hidden: true }, "Cancel");
  const [keep, confirm] = [el("button", { autofocus: true }, "Keep it"), el("button.danger", {}, "Cancel the job")];
  const [question, failure] = [`Cancel job ${job}?`, el("p.notice.bad", { role: "alert" })];
  const effect = el("p.muted", {}, "Its processes get TERM, and KILL once its grace period is over.");
  const subject = el("div");
  const buttons = el("div.pager", {}, keep, confirm);
  const dialog = el("dialog", { "aria-label": question }, el("h2", {}, question), subject, effect, failure, buttons);
  button.addEventListener("click", () => {
    failure.hidden = true;
    dialog.showModal();
  });
  keep.addEventListener("click", () => dialog.close());
  confirm.addEventListener("click", async () => {
    confirm.disabled = true;
    try {
      await request(`jobs/${job}/cancel`, {}, { method: "POST", signal: AbortSignal.timeout(PATIENCE_MS) });
      dialog.close();
      poller.hurry();
    } catch (error) {
      Object.assign(failure, { textContent: explain(error), hidden: false });
    }
    confirm.disabled = false;
  });
  return { button, dialog, subject };
}

/**
 * @param {object} job
 * @returns {Child} What a cancel of it would end.
 */
function cancelSubject(job) {
  const noun = job.kind === "array" ? "element" : "task";
  const scope = job.members
    ? `This ends ${counted(job.members.running, `running ${noun}`)}, and ${number(job.members.pending)} that wait.`
    : `It is ${words(job.state)}${job.started_at ? `, for ${elapsed(job)} so far` : ""}.`;
  const command = el("code", {}, valuesText(job.values) || job.command);
  return [el("p.clip", {}, job.name && el("strong", {}, job.name, " "), command), el("p", {}, scope)];
}

/**
 * @param {string} id Such as `7` or `7.3`.
 * @param {string} back The overview's hash, with the filters that it had.
 * @returns {View}
 */
function jobView(id, back) {
  const [title, above, below] = [el("h1", {}, `Job ${id}`), el("div.stack"), el("div.stack")];
  const [cancel, whole] = [cancelControl(id), id.split(".")[0]];
  const log = new LogPanel((key) => location.replace(hashWith({ log: key })));
  const [state, rows, members] = [stateChoice(), el("div"), el("div.stack")];
  const parent = whole !== id && [" / ", jobLink(whole, `Job ${whole}`)];
  const trail = el("nav", {}, el("a", { href: back }, "← All jobs"), parent);
  const head = el("div.title", {}, title, cancel.button);
  const failures = el("a.button", { href: `#/jobs/${id}?state=unsuccessful` }, "Show what failed");
  log.element.hidden = true;
  return {
    element: el("div.stack", {}, trail, head, above, log.element, below, members, cancel.dialog),
    enter(query) {
      document.title = `Job ${id} · headlet`;
      choose(state, query.get("state"));
    },
    leave: () => log.close(),
    async refresh(get, _overview, query) {
      const pages = cursors(query);
      const answer = await get(`jobs/${id}`, { after: pages.at(-1), state: state.value });
      const { job } = answer;
      patch(title, `Job ${id}`, job.name && el("span.muted", {}, job.name), badge(job.state));
      cancel.button.hidden = FINAL.includes(job.state);
      patch(cancel.subject, cancelSubject(job));
      patch(above, job.reason && el(`p.notice.reason.${tone(job.state)}`, {}, job.reason), facts(job));
      patch(below, jobTables(answer));
      if (job.members) {
        if (!members.firstChild) members.append(card(job.kind === "array" ? "Elements" : "Tasks", [failures, state], rows));
        failures.hidden = !job.members.failed || Boolean(state.value);
        patch(rows, jobTable(answer.members), pager(pages, answer.next, ["Previous", "Next"]));
      }
      const sources = job.kind === "array" ? [] : logSources(job, answer.members);
      // A reader who has scrolled up is not taken to the next attempt.
      const wanted = query.get("log") ?? (!log.isFollowing && log.source.key);
      const source = sources.find(({ key }) => key === wanted) ?? sources.at(-1);
      log.element.hidden = !source;
      if (source) log.show(sources, source);
    },
  };
}

/** Refreshes the view that the address names, one request at a time, while the page is visible. */
const poller = {
  /** @type {?View} */
  view: null,
  path: "",
  overviewHash: "#/",
  round: new AbortController(),
  /** How far each page was scrolled when it was left, and how far the present one is still to be. */
  places: new Map(),
  place: 0,

  navigate() {
    const { path, query } = route();
    const job = path.match(/^\/jobs\/(\d+(?:\.\d+)?)$/)?.[1];
    if (!job) this.overviewHash = location.hash || "#/";
    if (path !== this.path) {
      const [main, isFirst] = [document.querySelector("main"), !this.view];
      this.view?.leave?.();
      this.places.set(this.path, scrollY);
      this.place = this.places.get(path) ?? 0;
      [this.path, this.view] = [path, job ? jobView(job, this.overviewHash) : overviewView()];
      main.replaceChildren(this.view.element);
      if (!isFirst) main.focus({ preventScroll: true });
      scrollTo(0, 0);
    }
    this.view.enter?.(query);
    this.hurry();
  },

  /** Gives up the present round, or the wait after it, and begins the next. */
  hurry() {
    this.round.abort();
  },

  /** @param {AbortSignal} signal */
  async refresh(signal) {
    const problem = document.getElementById("problem");
    const get = async (path, query = {}) => {
      const limited = AbortSignal.any([signal, AbortSignal.timeout(PATIENCE_MS)]);
      const answer = await (await request(path, query, { signal: limited })).json();
      signal.throwIfAborted();
      return answer;
    };
    let text = "";
    try {
      const overview = await get("overview");
      const { version, started_at } = overview.info;
      clock.set(overview.now);
      const uptime = duration((clock.now() - Date.parse(started_at)) / 1000, 1);
      patch(document.getElementById("agent"), `version ${version} · up ${uptime}`);
      await this.view.refresh(get, overview, route().query);
      if (this.place) scrollTo(0, this.place);
      this.place = 0;
    } catch (error) {
      if (signal.aborted) return;
      text = explain(error) + (error instanceof Refusal ? "" : " What is shown may be out of date. Trying again…");
    }
    patch(problem, text);
    problem.hidden = !text;
  },

  async run() {
    for (;;) {
      const { signal } = (this.round = new AbortController());
      const hurried = new Promise((resolve) => signal.addEventListener("abort", resolve));
      if (document.hidden) {
        await hurried;
        continue;
      }
      const after = (delay) => new Promise((resolve) => setTimeout(resolve, delay));
      const due = after(POLL_MS);
      await this.refresh(signal);
      // The beat is even, so that countdowns skip no second, but a slow agent still gets a rest.
      await Promise.race([hurried, Promise.all([due, after(POLL_MS / 2)])]);
    }
  },
};

// The browser would scroll before the page has its rows again.
history.scrollRestoration = "manual";
addEventListener("hashchange", () => poller.navigate());
document.addEventListener("visibilitychange", () => poller.hurry());
poller.navigate();
poller.run();
