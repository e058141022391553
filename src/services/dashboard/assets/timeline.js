// What ran on each CPU slot and each GPU. The agent counts CPUs and pins none, so the slots are this page's own.

/** `parts` is how many pieces the axis is marked off in. */
const WINDOWS = [
  { seconds: 60, text: "Last minute", parts: 4 },
  { seconds: 300, text: "Last 5 minutes", parts: 5 },
  { seconds: 3600, text: "Last hour", parts: 4 },
  { seconds: 21600, text: "Last 6 hours", parts: 6 },
  { seconds: 86400, text: "Last day", parts: 4 },
  { seconds: 604800, text: "Last week", parts: 7 },
];
const USUAL_WINDOW = 300;
/** Bars shorter than this part of the window are drawn as one with their neighbours. */
const FINEST = 1 / 150;
const MOST_SLOT_LABELS = 16;
/** The style sheet draws its stripes and labels at the same height. */
const LANE_PIXELS = 20;
/** Amounts are exact in thousandths. */
const SLOT = 1000;

/**
 * @typedef {{job: string, name: ?string, state: string, cpus: number, gpus: string[], started_at: string,
 *   ended_at: ?string, key: string, start: number, end: number}} Bar
 * @typedef {[from: number, to: number]} Span Part of the vertical axis.
 * @typedef {{bar: Bar, span: Span, count?: number}} Piece
 */

/**
 * @param {Span[]} taken
 * @param {number} capacity
 * @param {number} amount
 * @returns {Span[]} The first gap that holds the amount, or else as many gaps as it takes, past capacity if need be.
 */
function allot(taken, capacity, amount) {
  const gaps = [];
  let edge = 0;
  for (const [from, to] of taken.sort((a, b) => a[0] - b[0])) {
    if (from > edge) gaps.push([edge, from]);
    edge = to;
  }
  gaps.push([edge, Infinity]);
  const whole = gaps.find(([from, to]) => Math.min(to, capacity) - from >= amount);
  const spans = [];
  for (const [from, to] of whole ? [whole] : gaps) {
    const part = Math.min(amount, to - from);
    if (part > 0) spans.push([from, from + part]);
    amount -= part;
  }
  return spans;
}

/**
 * @param {Bar[]} bars In order of start.
 * @param {number} capacity
 * @param {(bar: Bar) => number} amount
 * @param {Map<string, Span[]>} [before] The last result. Bars keep their places, so that none jumps as others leave.
 * @returns {Map<string, Span[]>} Each bar's place, by its key.
 */
function pack(bars, capacity, amount, before) {
  const places = new Map();
  let active = [];
  for (const bar of bars) {
    active = active.filter((other) => other.end > bar.start);
    const taken = active.flatMap((other) => places.get(other.key));
    const old = before?.get(bar.key);
    const isFree = old?.every(([from, to]) => taken.every((span) => span[1] <= from || span[0] >= to));
    places.set(bar.key, isFree ? old : allot(taken, capacity, amount(bar)));
    active.push(bar);
  }
  return places;
}

/**
 * Jobs that overlap on a GPU each hold a fraction of it, and get equal parts of its lane.
 * @param {Bar[]} bars Those of one GPU, in order of start.
 * @returns {Piece[]} With spans between 0 and 1.
 */
function share(bars) {
  const groups = [];
  let end = -Infinity;
  for (const bar of bars) {
    if (bar.start >= end) groups.push([]);
    groups.at(-1).push(bar);
    end = Math.max(end, bar.end);
  }
  return groups.flatMap((group) => {
    const places = pack(group, Infinity, () => 1);
    const depth = Math.max(...[...places.values()].map(([span]) => span[1]));
    return group.map((bar) => ({ bar, span: places.get(bar.key)[0].map((edge) => edge / depth) }));
  });
}

/**
 * @param {Piece[]} pieces
 * @param {number} grain In milliseconds.
 * @returns {Piece[]} One for each crowd of short ones. A failure stands for its crowd.
 */
function thinned(pieces, grain) {
  const kept = new Map();
  for (const piece of pieces) {
    const { bar, span } = piece;
    const key = `${bar.end - bar.start < grain ? Math.floor(bar.start / grain) : bar.key} ${span}`;
    const other = kept.get(key);
    kept.set(key, { ...(other && tone(bar.state) !== "bad" ? other : piece), count: (other?.count ?? 0) + 1 });
  }
  return [...kept.values()];
}

class Timeline {
  window = select("Window", WINDOWS.map(({ seconds, text }) => [seconds, text]));
  note = el("span.muted");
  chart = el("div.timeline");
  element = card("Timeline", [this.note, this.window], this.chart);
  /** @type {Map<string, Span[]>} */
  places = new Map();

  /**
   * @param {{now: string, bars: object[], is_cut: boolean}} answer
   * @param {number} seconds
   * @param {{cpus: number, gpus: {id: string, model: ?string}[]}} capacity
   */
  draw(answer, seconds, capacity) {
    const [now, width] = [Date.parse(answer.now), seconds * 1000];
    const timed = (bar) => ({
      ...bar,
      key: `${bar.job} ${bar.started_at}`,
      start: Date.parse(bar.started_at),
      end: bar.ended_at ? Date.parse(bar.ended_at) : Infinity,
    });
    const bars = answer.bars.map(timed).filter((bar) => bar.end > now - width).sort((a, b) => a.start - b.start);
    const lane = (key, labels, height, pieces, extent) => {
      const pixels = { across: this.chart.clientWidth, down: height };
      const drawn = thinned(pieces, width * FINEST).map((piece) => drawPiece(piece, now, width, extent, pixels));
      const track = el("div.track", { style: { height: `${height}px` } }, drawn);
      return el("div.lane", { "data-key": key }, el("div.labels", {}, labels), track);
    };

    this.places = pack(bars, capacity.cpus * SLOT, (bar) => Math.round(bar.cpus * SLOT), this.places);
    const pieces = bars.flatMap((bar) => this.places.get(bar.key).map((span) => ({ bar, span })));
    const slots = Math.ceil(pieces.reduce((most, { span }) => Math.max(most, span[1] / SLOT), capacity.cpus)) || 1;
    const step = Math.ceil(slots / MOST_SLOT_LABELS);
    const rows = Math.ceil(slots / step);
    const labels = Array.from({ length: rows }, (_, row) => el("span", {}, `CPU ${row * step}`));
    const gpus = capacity.gpus.map(({ id, model }) => {
      const label = el("span", { title: [id, model].join(" ").trim() }, `GPU ${id}`);
      return lane(`gpu ${id}`, label, LANE_PIXELS, share(bars.filter((bar) => bar.gpus.includes(id))), 1);
    });
    const { parts } = WINDOWS.find((window) => window.seconds === seconds);
    const mark = (_, part) =>
      el("span", {}, part < parts ? `−${duration(seconds - (seconds / parts) * part)}` : "now");
    patch(
      this.chart,
      lane("cpus", labels, rows * LANE_PIXELS, pieces, rows * step * SLOT),
      gpus,
      el("div.axis", { "aria-hidden": "true" }, Array.from({ length: parts + 1 }, mark)),
    );
    patch(this.note, answer.is_cut ? "Only the latest jobs are drawn" : !bars.length && "Nothing ran");
  }
}

/**
 * @param {Piece} piece
 * @param {number} now
 * @param {number} width The window, in milliseconds.
 * @param {number} extent Where the lane's vertical axis ends.
 * @param {{across: number, down: number}} pixels The lane's size.
 * @returns {HTMLElement}
 */
function drawPiece({ bar, span: [from, to], count }, now, width, extent, pixels) {
  const [start, end] = [Math.max(bar.start, now - width), Math.min(bar.end, now)];
  const [length, thickness] = [Math.max(0, end - start) / width, (to - from) / extent];
  const label = [bar.job, bar.name].join(" ").trim();
  const title = `${label}: ${words(bar.state)}, ${elapsed(bar)}${count > 1 ? `, and ${count - 1} more` : ""}`;
  const style = {
    right: percent((now - end) / width),
    width: percent(length),
    top: percent(from / extent),
    height: percent(thickness),
  };
  // Finished bars may be thousands, so the keyboard skips them. The table leads to the same jobs.
  const tabindex = bar.ended_at && -1;
  const attributes = { href: `#/jobs/${bar.job}`, "data-key": `${bar.key} ${from}`, title, tabindex, style };
  const room = thickness * pixels.down < 15 ? 0 : length * pixels.across;
  return el(`a.bar.${tone(bar.state)}`, attributes, room > 70 ? label : room > 10 * bar.job.length + 10 && bar.job);
}
