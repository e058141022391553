// Enough of a terminal for colours and progress bars.

const LOG_LINES = 2000;
/** Longer lines are broken. */
const LOG_COLUMNS = 1000;
/** The most that is drawn, in characters. A change of style costs an element, so it counts as `RUN_WEIGHT`. */
const LOG_WEIGHT = 400_000;
const RUN_WEIGHT = 40;
const LONGEST_SEQUENCE = 256;

/**
 * @typedef {{color?: string, background?: string, bold?: boolean, faint?: boolean, italic?: boolean,
 *   underline?: boolean, inverse?: boolean, strike?: boolean}} Pen
 * @typedef {{characters: string[], pens: Pen[], isStale: boolean, weight: number, element?: HTMLElement}} Line
 */

/** @type {Pen} */
const PLAIN = {};
/** @type {Record<number, Pen>} */
const PEN_CHANGES = {
  1: { bold: true }, 2: { faint: true }, 3: { italic: true }, 4: { underline: true }, 7: { inverse: true },
  9: { strike: true }, 22: { bold: false, faint: false }, 23: { italic: false }, 24: { underline: false },
  27: { inverse: false }, 29: { strike: false }, 39: { color: undefined }, 49: { background: undefined },
};

/**
 * @param {number} index One of xterm's 256 colours.
 * @returns {string | undefined}
 */
function paletteColor(index) {
  if (!(index >= 0 && index < 256)) return undefined;
  if (index < 16) return `var(--ansi-${index})`;
  const level = (step) => (step ? 55 + 40 * step : 0);
  const channel = (place) => (index < 232 ? level(Math.floor((index - 16) / place) % 6) : 8 + 10 * (index - 232));
  return `rgb(${[36, 6, 1].map(channel)})`;
}

/**
 * @param {Pen} pen
 * @param {string} parameters Those of an SGR sequence, such as `1;38;5;208` or `38:2::255:128:0`.
 * @returns {Pen}
 */
function restyled(pen, parameters) {
  const rest = parameters.split(";");
  while (rest.length) {
    const [code, ...parts] = rest.shift().split(":").map(Number);
    if (code === 0) pen = PLAIN;
    else if (code === 38 || code === 48 || code === 58) {
      const mode = parts.length ? parts.shift() : Number(rest.shift());
      const values = parts.length ? parts.slice(-3) : rest.splice(0, mode === 2 ? 3 : 1).map(Number);
      const color = mode === 2 ? `rgb(${values})` : paletteColor(values[0]);
      // 58 colours the underline, which is not drawn apart.
      if (code !== 58) pen = { ...pen, [code === 38 ? "color" : "background"]: color };
    } else if (code === 4 && parts[0] === 0) pen = { ...pen, underline: false };
    else if ([3, 4, 9, 10].includes(Math.floor(code / 10)) && code % 10 < 8) {
      const isText = code < 40 || (code >= 90 && code < 100);
      pen = { ...pen, [isText ? "color" : "background"]: paletteColor((code % 10) + (code >= 90 ? 8 : 0)) };
    } else pen = { ...pen, ...PEN_CHANGES[code] };
  }
  return pen;
}

/**
 * @param {string} text
 * @param {Pen} pen
 * @returns {Child}
 */
function styledRun(text, pen) {
  if (pen === PLAIN) return text;
  const classes = ["bold", "faint", "italic", "underline", "strike"].filter((name) => pen[name]);
  const style = pen.inverse
    ? { color: pen.background ?? "var(--log)", backgroundColor: pen.color ?? "var(--log-text)" }
    : { color: pen.color ?? "", backgroundColor: pen.background ?? "" };
  return el(["span", ...classes].join("."), { style }, text);
}

/** Takes bytes cut at any point, and keeps the last lines that they would leave on a screen. */
class Terminal {
  decoder = new TextDecoder();
  /** @type {Line[]} */
  lines = [];
  row = 0;
  column = 0;
  pen = PLAIN;
  /** @type {"text" | "escape" | "designator" | "control" | "string"} */
  mode = "text";
  parameters = "";
  hasDropped = false;
  /** How many times the usual number of lines it keeps. */
  room = 1;

  /** @param {Uint8Array} [bytes] None at the end of the log. */
  write(bytes) {
    for (const character of this.decoder.decode(bytes, { stream: Boolean(bytes) })) this.take(character);
    this.drop(this.lines.length - this.room * LOG_LINES);
  }

  /** @param {string} character */
  take(character) {
    const mode = this.mode;
    this.mode = "text";
    if (character === "\x1b") this.mode = "escape";
    // A newline ends any sequence, so that a broken one cannot swallow the rest of the log.
    else if (mode === "text" || character === "\n") this.print(character);
    else if (mode === "string") this.mode = character === "\x07" ? "text" : "string";
    else if (mode === "control") {
      if (character >= " " && character < "@") {
        this.mode = "control";
        if (this.parameters.length < LONGEST_SEQUENCE) this.parameters += character;
      } else if (/^[\d;:]*$/.test(this.parameters)) this.obey(character, this.parameters);
    } else if (character >= " " && character < "0") this.mode = "designator";
    else if (mode === "escape" && character === "[") [this.mode, this.parameters] = ["control", ""];
    else if (mode === "escape" && "]PX^_".includes(character)) this.mode = "string";
  }

  /** @param {string} character */
  print(character) {
    if (character === "\n") this.feed();
    else if (character === "\r") this.column = 0;
    else if (character === "\b") this.column = Math.max(0, this.column - 1);
    else if (character === "\t") this.column += 8 - (this.column % 8);
    else if (character >= " " && (character < "\x7f" || character > "\x9f")) {
      if (this.column >= LOG_COLUMNS) this.feed();
      const { characters, pens } = this.edit();
      while (characters.length < this.column) {
        characters.push(" ");
        pens.push(PLAIN);
      }
      characters[this.column] = character;
      pens[this.column++] = this.pen;
    }
  }

  feed() {
    this.edit();
    this.row += 1;
    this.column = 0;
    if (this.lines.length > 2 * this.room * LOG_LINES) this.drop(this.room * LOG_LINES);
  }

  /** @returns {Line} The cursor's line, marked to be drawn again. */
  edit() {
    while (this.lines.length <= this.row) this.lines.push({ characters: [], pens: [], isStale: true, weight: 0 });
    this.lines[this.row].isStale = true;
    return this.lines[this.row];
  }

  /**
   * @param {string} command The last character of a control sequence.
   * @param {string} parameters
   */
  obey(command, parameters) {
    const value = Number.parseInt(parameters, 10) || 0;
    const count = Math.max(1, value);
    if (command === "m") this.pen = restyled(this.pen, parameters);
    if (command === "A" || command === "F") this.row = Math.max(0, this.row - count);
    if (command === "B" || command === "E") this.row = Math.min(this.lines.length, this.row + count);
    if (command === "E" || command === "F") this.column = 0;
    if (command === "C") this.column = Math.min(LOG_COLUMNS, this.column + count);
    if (command === "D") this.column = Math.max(0, this.column - count);
    if (command === "G") this.column = Math.min(LOG_COLUMNS, count - 1);
    if (command === "K") this.erase(value);
    // Only what is below the cursor: clearing the whole screen would hide the log's history.
    if (command === "J" && value === 0) {
      this.erase(0);
      for (const line of this.lines.splice(this.row + 1)) line.element?.remove();
    }
  }

  /** @param {number} part 0 from the cursor on, 1 up to the cursor, 2 the whole line. */
  erase(part) {
    const { characters, pens } = this.edit();
    if (part === 1) {
      characters.fill(" ", 0, this.column + 1);
      pens.fill(PLAIN, 0, this.column + 1);
    } else characters.length = pens.length = part === 0 ? Math.min(this.column, characters.length) : 0;
  }

  /** @param {number} count How many of the oldest lines to forget. */
  drop(count) {
    if (count <= 0) return;
    for (const line of this.lines.splice(0, count)) line.element?.remove();
    this.row = Math.max(0, this.row - count);
    this.hasDropped = true;
  }

  /** @param {HTMLElement} screen Gets an element for each line; only those that changed are touched. */
  draw(screen) {
    let first = this.lines.length;
    for (let weight = 0; first > 0 && weight < this.room * LOG_WEIGHT; weight += this.lines[first].weight) {
      const line = this.lines[--first];
      if (!line.isStale) continue;
      const { characters, pens } = line;
      const runs = [];
      for (let start = 0, end = 1; end <= characters.length; end++) {
        if (pens[end] === pens[start]) continue;
        runs.push(styledRun(characters.slice(start, end).join(""), pens[start]));
        start = end;
      }
      patch((line.element ??= el("div")), runs);
      Object.assign(line, { isStale: false, weight: characters.length + RUN_WEIGHT * runs.length });
    }
    this.drop(first);
    for (const { element } of this.lines) if (!element.parentNode) screen.append(element);
  }
}
