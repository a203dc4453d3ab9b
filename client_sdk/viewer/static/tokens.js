// A row as tokens, with a cursor.

import { fill, h } from "./dom.js";
import { forkTitle } from "./forks.js";
import { imageFigure } from "./images.js";
import { layOut } from "./lines.js";
import { tokenElement, tokenFacts, tokenRuler } from "./token.js";
import { SPARE_LINES, VirtualList, clamp } from "./virtual.js";

// The gutter, as in the style sheet, and a margin.
const NOT_FOR_TOKENS_PX = 92;

export class TokenPane {
  lines = [];

  /** `onMove(position)` is called when the user moves the cursor, and is to call `show`. */
  constructor(turns, onMove) {
    Object.assign(this, { turns, onMove });
    this.tip = h("div.tip", { hidden: "" });
    this.list = new VirtualList(22, (index) => this.line(this.lines[index]), {
      role: "group",
      "aria-label": "Tokens",
      onclick: ({ target }) => positionOf(target) !== null && onMove(positionOf(target)),
      onmousemove: ({ target }) => this.hover(target),
      onwheel: () => (this.tip.hidden = true),
      oncopy: (event) => this.copy(event),
      onmouseleave: () => (this.tip.hidden = true),
    });
    this.status = h("div.status", { role: "status" });
    this.element = h("div.tokens", this.list.element, this.status, this.tip);
    // Only a new width moves tokens. A note that appears above must not scroll back to the cursor.
    const rewrap = () => this.row && this.room !== this.width && this.show(this.row, this.cursor, true);
    new ResizeObserver(rewrap).observe(this.list.element);
  }

  get room() {
    return this.list.element.clientWidth - NOT_FOR_TOKENS_PX;
  }

  get keys() {
    return [
      [["ArrowRight", "l"], "Next token", () => this.onMove(this.row.spanAt(this.cursor).end)],
      [["ArrowLeft", "h"], "Previous token", () => this.onMove(this.cursor - 1)],
      [["ArrowDown"], "Next line", () => this.moveLines(1)],
      [["ArrowUp"], "Previous line", () => this.moveLines(-1)],
      [["PageDown"], "Down a page", () => this.moveLines(this.list.pageSize)],
      [["PageUp"], "Up a page", () => this.moveLines(-this.list.pageSize)],
      [["Home"], "First token", () => this.onMove(0)],
      [["End"], "Last token", () => this.onMove(Infinity)],
    ];
  }

  show(row, cursor, jump) {
    const width = this.room;
    if (width < 0 || !row.length) return;
    this.cursor = row.spanAt(cursor).start;
    // First, since the facts can take another line from the tokens.
    fill(this.status, tokenFacts(row, this.cursor));
    if (row !== this.row || width !== this.width) {
      const { fontSize, fontFamily } = getComputedStyle(this.list.element);
      if (row !== this.row) this.ruler = tokenRuler(row, `${fontSize} ${fontFamily}`);
      Object.assign(this, { row, width, lines: layOut(row, this.turns, width, this.ruler) });
      this.list.reset(this.lines.length);
    }
    if (this.lines[this.cursorLine].image) this.list.reveal(this.cursorLine + SPARE_LINES, jump);
    this.list.reveal(this.cursorLine, jump);
    this.element.querySelector(".cursor")?.classList.remove("cursor");
    this.element.querySelector(`[data-position="${this.cursor}"]`)?.classList.add("cursor");
    this.tip.hidden = true;
  }

  /** Marks the tokens `{ start, end }` of `row`, or none. */
  mark(row, span) {
    this.found = span && { ...span, row };
    for (const token of this.element.querySelectorAll("[data-position]"))
      token.classList.toggle("found", this.isFound(positionOf(token)));
  }

  isFound(position) {
    return this.found?.row === this.row && this.found.start <= position && position < this.found.end;
  }

  /** Adds to the facts of the token under the cursor, until that moves. */
  remark(text) {
    this.status.append(h("span.fact.remark", text));
    this.list.reveal(this.cursorLine);
  }

  get cursorLine() {
    return this.lines.findIndex((line) => this.cursor < line.end);
  }

  moveLines(by) {
    const from = this.cursorLine;
    let index = clamp(from + by, 0, this.lines.length - 1);
    while (this.lines[index] && this.lines[index].start === this.lines[index].end) index += Math.sign(by);
    const line = this.lines[index];
    this.onMove(line ? Math.min(line.start + this.cursor - this.lines[from].start, line.end - 1) : 0);
  }

  line({ kind, start, end, label, detail, turn, image }) {
    if (kind === "fork") return h("div.line.heading.fork", h("span.gutter"), h("b", "fork"), forkTitle(turn));
    if (label) {
      const rest = h("span.detail", { title: detail }, detail);
      return h(`div.line.heading.${kind}`, h("span.gutter"), h("b", label), rest);
    }
    const tokens = image
      ? [imageFigure(image, { "data-position": start, "--below": SPARE_LINES })]
      : Array.from({ length: end - start }, (_, offset) => tokenElement(this.row, start + offset));
    tokens[this.cursor - start]?.classList.add("cursor");
    tokens.forEach((token, offset) => token.classList.toggle("found", this.isFound(start + offset)));
    return h(`div.line.${kind}`, h("span.gutter", { "data-start": end > start ? start : null }), tokens);
  }

  /** The tokens' own text, without the line breaks and marks that the page adds. */
  copy(event) {
    const tokens = [...this.element.querySelectorAll("[data-position]")];
    const picked = tokens.filter((token) => getSelection().containsNode(token, true)).map(positionOf);
    if (!picked.length) return;
    const text = this.row.spelling.text(picked[0], this.row.spanAt(picked.at(-1)).end);
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  }

  hover(target) {
    const position = positionOf(target);
    this.tip.hidden = position === null;
    if (position === null) return;
    const { left, top } = target.closest("[data-position]").getBoundingClientRect();
    fill(this.tip, tokenFacts(this.row, position));
    this.tip.style.left = `${clamp(left, 0, innerWidth - this.tip.offsetWidth - 8)}px`;
    this.tip.style.top = `${Math.max(0, top - this.tip.offsetHeight - 6)}px`;
  }
}

function positionOf(target) {
  const token = target.closest("[data-position]");
  return token && Number(token.dataset.position);
}
