// What the other scripts build on: elements, formats, and requests to the agent.
// The scripts are joined into one, in the order dom, terminal, log, timeline, views.
"use strict";

/** @typedef {Node | string | number | null | undefined | false | Child[]} Child */

/**
 * Escapes the controls that are invisible, or that would reverse the text around them.
 * @param {unknown} text
 */
function printable(text) {
  return String(text).replace(/[\p{Bidi_Control}\x80-\x9f]/gu, (control) => `\\u{${control.charCodeAt(0).toString(16)}}`);
}

/**
 * Strings become text nodes. Nothing on the page is ever parsed as markup.
 * @param {Child[]} children
 * @returns {Node[]}
 */
function nodes(children) {
  const present = children.flat(Infinity).filter((child) => child || child === 0);
  return present.map((child) => (child instanceof Node ? child : document.createTextNode(printable(child))));
}

/**
 * @param {string} name A tag with its classes, as in `td.number`.
 * @param {Record<string, any>} [attributes] Those that are null or false are left out; `style` is an object.
 * @param {...Child} children
 * @returns {HTMLElement}
 */
function el(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  for (const [key, value] of Object.entries(attributes)) {
    // The content security policy refuses style attributes, but allows the CSSOM.
    if (key === "style") Object.assign(element.style, value);
    else if (value != null && value !== false) element.setAttribute(key, value === true ? "" : key === "title" ? printable(value) : value);
  }
  element.append(...nodes(children));
  return element;
}

/**
 * Gives `parent` these children, changing only what differs, so that focus, selection and scrolling survive.
 * Children are matched by `data-key`, or else in order. Listeners are not carried over: put them on `parent`.
 * @param {Element} parent
 * @param {...Child} children
 */
function patch(parent, ...children) {
  const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const spare = new Map();
  for (const node of [...parent.childNodes].reverse()) {
    if (!spare.has(identity(node))) spare.set(identity(node), []);
    spare.get(identity(node)).push(node);
  }
  const wanted = nodes(children).map((fresh) => {
    const old = spare.get(identity(fresh))?.pop();
    if (old && !old.isEqualNode(fresh)) copy(fresh, old);
    return old ?? fresh;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * @param {Node} fresh
 * @param {Node} old
 */
function copy(fresh, old) {
  if (!(old instanceof Element)) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = fresh.style.cssText;
    else old.setAttribute(name, value);
  }
  patch(old, [...fresh.childNodes]);
}

/** The agent's time, which the browser's may be far from. */
const clock = {
  offset: Date.now() - performance.now(),
  /** @param {string} timestamp */
  set(timestamp) {
    this.offset = Date.parse(timestamp) - performance.now();
  },
  /** @returns {number} Milliseconds since the epoch. */
  now() {
    return this.offset + performance.now();
  },
};

/** @type {(value: number) => string} */
const number = (value) => value.toLocaleString("en");
/** @type {(count: number, noun: string) => string} */
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
/** @type {(name: string) => string} */
const words = (name) => name.replaceAll("_", " ");
/** @type {(fraction: number) => string} */
const percent = (fraction) => `${(fraction * 100).toFixed(3)}%`;
/** @type {(job: {id: number, member: ?number}) => string} */
const reference = (job) => (job.member == null ? `${job.id}` : `${job.id}.${job.member}`);
/** A path that is not UTF-8 comes as bytes. @type {(path: string | number[]) => string} */
const pathText = (path) => (Array.isArray(path) ? new TextDecoder().decode(Uint8Array.from(path)) : path);

/**
 * @param {number} seconds
 * @param {number} [units] How many units to show: `1h 5m` has two.
 * @returns {string}
 */
function duration(seconds, units = 2) {
  const whole = Math.max(0, Math.floor(seconds));
  const parts = [[whole / 86400, "d"], [(whole / 3600) % 24, "h"], [(whole / 60) % 60, "m"], [whole % 60, "s"]];
  const first = parts.findIndex(([count, unit]) => count >= 1 || unit === "s");
  const shown = parts.slice(first, first + units).filter(([count], index) => count >= 1 || index === 0);
  return shown.map(([count, unit]) => Math.floor(count) + unit).join(" ");
}

/**
 * @param {number} bytes
 * @returns {string}
 */
function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/**
 * @param {{started_at: ?string, ended_at: ?string}} run
 * @returns {string} How long it took, or has taken so far.
 */
function elapsed({ started_at, ended_at }) {
  if (!started_at) return "";
  const seconds = ((ended_at ? Date.parse(ended_at) : clock.now()) - Date.parse(started_at)) / 1000;
  return seconds < 1 ? "<1s" : duration(seconds);
}

/**
 * @param {?string} timestamp
 * @returns {Child} `5m ago` or `in 5m`, with the exact time as a tooltip.
 */
function relative(timestamp) {
  if (!timestamp) return null;
  const seconds = (clock.now() - Date.parse(timestamp)) / 1000;
  const text = Math.abs(seconds) < 1 ? "now" : seconds < 0 ? `in ${duration(-seconds)}` : `${duration(seconds, 1)} ago`;
  return el("time", { datetime: timestamp, title: new Date(timestamp).toString() }, text);
}

/** The colour of each state of a job, a service or a replica. The rest are grey. */
const TONES = {
  busy: ["running", "setting_up", "starting"],
  good: ["succeeded", "ready"],
  warn: ["cancelling", "not_ready", "draining", "stopping"],
  bad: ["failed", "failed_setup", "timed_out", "lost"],
};
/** @type {(state: string) => string} */
const tone = (state) => Object.keys(TONES).find((name) => TONES[name].includes(state)) ?? "quiet";
/** @type {(state: string) => HTMLElement} */
const badge = (state) => el(`span.badge.${tone(state)}`, {}, words(state));
/** @type {(job: string | number, text?: string) => HTMLElement} */
const jobLink = (job, text) => el("a", { href: `#/jobs/${job}` }, text ?? job);

/**
 * @template Row
 * @param {Row[]} rows
 * @param {(row: Row, index: number) => string | number} key
 * @param {[heading: string, classes: string, cell: (row: Row, index: number) => Child][]} columns
 * @returns {HTMLElement}
 */
function table(rows, key, columns) {
  const headings = columns.map(([heading, classes]) => el(`th${classes}`, { scope: "col" }, heading));
  const cells = (row, index) => columns.map(([, classes, cell]) => el(`td${classes}`, {}, cell(row, index)));
  const body = rows.map((row, index) => el("tr", { "data-key": key(row, index) }, cells(row, index)));
  return el("table", {}, el("thead", {}, el("tr", {}, headings)), el("tbody", {}, body));
}

/**
 * @param {string} title
 * @param {Child} tools What stands beside the title.
 * @param {...Child} content
 * @returns {HTMLElement}
 */
function card(title, tools, ...content) {
  const head = el("div.head", {}, el("h2", {}, title), tools);
  return el("section.card", { "aria-label": title, "data-key": title }, head, content);
}

/**
 * @param {string} label
 * @param {[value: string | number, text: string][]} options
 * @returns {HTMLSelectElement}
 */
function select(label, options) {
  return el("select", { "aria-label": label }, options.map(([value, text]) => el("option", { value }, text)));
}

/** The agent answered, and said no. */
class Refusal extends Error {}

const TOKEN = new URLSearchParams(location.search).get("token");

/**
 * @param {string} path Under `/api/`.
 * @param {Record<string, string | number | null | undefined>} query Empty values are left out.
 * @param {RequestInit} options
 * @returns {Promise<Response>}
 */
async function request(path, query, options) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== ""));
  const response = await fetch(`/api/${path}?${search}`, { ...options, headers: { Authorization: `Bearer ${TOKEN}` } });
  if (!response.ok) throw new Refusal((await response.text()).trim() || response.statusText);
  return response;
}

/**
 * @param {unknown} error
 * @returns {string}
 */
function explain(error) {
  return error instanceof Refusal ? `The agent says: ${error.message}` : "The agent cannot be reached.";
}
