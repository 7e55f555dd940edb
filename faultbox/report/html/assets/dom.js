// Builds elements. Text only ever becomes a text node, with control characters spelled out.

const UNPRINTABLE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]/gu;

function visible(text) {
  return String(text).replace(UNPRINTABLE, (character) => {
    const code = character.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
  });
}

const isAbsent = (value) => value === null || value === undefined || value === false;

function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (!isAbsent(child)) element.append(child instanceof Node ? child : visible(child));
  }
  return element;
}

function build(create, selector, children) {
  const [tag, ...classes] = selector.split(".");
  const element = create(tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (!isAbsent(value)) element.setAttribute(name, visible(value));
  }
  return fill(element, children);
}

// h("a.class", {href, click() {}}, "text", element, [more])
const h = (selector, ...children) => build((tag) => document.createElement(tag), selector, children);
const svg = (selector, ...children) =>
  build((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), selector, children);

const number = (value) => Number(value).toLocaleString("en-US");
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const words = (...parts) => parts.filter(Boolean).join(" ");
const isRecord = (value) => value !== null && typeof value === "object" && !Array.isArray(value);

function duration(ms) {
  if (isAbsent(ms)) return "";
  return ms >= 10000 ? `${(ms / 1000).toFixed(2)} s` : `${number(Number(ms.toFixed(1)))} ms`;
}

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

// Adds a page of items at a time, so that ten thousand tests open as quickly as ten.
function paged(container, items, draw, size) {
  let shown = 0;
  const more = h("button.more", { click: extend });
  function extend() {
    container.append(...items.slice(shown, (shown += size)).map(draw));
    more.hidden = shown >= items.length;
    fill(more, `Show more (${number(Math.max(0, items.length - shown))} left)`);
  }
  extend();
  return more;
}

// A heading that starts with "#" is for a column of numbers.
function table(headings, items, cellsOf) {
  const align = (at) => (headings[at].startsWith("#") ? ".number" : "");
  const body = h("tbody");
  const row = (item) => h("tr", cellsOf(item).map((cell, at) => h(`td${align(at)}`, [cell])));
  const more = paged(body, items, row, 100);
  const head = headings.map((text, at) => h(`th${align(at)}`, { scope: "col" }, text.replace("#", "")));
  return h("div", h("div.card.scroll", h("table", h("thead", h("tr", head)), body)), more);
}

const facts = (pairs) => h("dl", pairs.map(([name, value]) => [h("dt", name), h("dd", [value])]));
const section = (id, title, ...children) =>
  h("section", { id }, h("h2", { tabindex: -1 }, title), children);
