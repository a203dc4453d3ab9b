// The only place where elements are made. A string always becomes text.

import { HIDDEN, codePoints, spelledOut } from "./text.js";

const SVG_TAGS = new Set(["svg", "path"]);

/** `h("a.big", { href }, "text")`. The attributes are optional, and children may be nested arrays. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) setAttribute(element, name, value);
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) element.append(child);
    else if (child !== null && child !== undefined && child !== false) appendText(element, String(child));
  }
  return element;
}

function setAttribute(element, name, value) {
  if (value === null || value === undefined) return;
  if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
  else if (name.startsWith("--")) element.style.setProperty(name, value);
  else element.setAttribute(name, name === "title" ? spelledOut(value) : value);
}

function appendText(element, text) {
  text.split(HIDDEN).forEach((part, index) => {
    if (part) element.append(index % 2 ? h("span.escape", codePoints(part)) : part);
  });
}

/** Text with its whitespace marked. The style sheet draws the marks, so no text can pass for one. */
export function marked(text) {
  const classes = { " ": "space", "\t": "tab", "\n": "newline" };
  return text
    .split(/( +|\t|\n)/)
    .map((part, index) => (index % 2 ? h(`span.${classes[part[0]]}`, part) : part));
}

/** The first `size` items, and a button for the next. */
export function paged(items, size, render, start = 0) {
  const shown = items.slice(start, start + size).map((item, index) => render(item, start + index));
  if (items.length <= start + size) return shown;
  const showMore = () => more.replaceWith(h("span.contents", paged(items, size, render, start + size)));
  const more = h("button.more", { onclick: showMore }, "Show more");
  return [shown, more];
}

/** A long text in parts of growing size. */
export function longText(text, size = 2000) {
  const end = size + (text.codePointAt(size - 1) > 0xffff);
  if (text.length <= end) return text;
  const showMore = () => more.replaceWith(h("span", longText(text.slice(end), size * 4)));
  const more = h(
    "button.more",
    { onclick: showMore },
    `${(text.length - end).toLocaleString("en")} more characters`,
  );
  return [text.slice(0, end), more];
}
