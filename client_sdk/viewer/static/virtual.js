// A list of lines of one height, of which only those in sight exist.

import { h } from "./dom.js";

export const SPARE_LINES = 6;

export class VirtualList {
  constructor(lineHeight, render, attributes = {}) {
    Object.assign(this, { lineHeight, render, count: 0, first: 0 });
    this.lines = h("div.lines", { "--line": `${lineHeight}px` });
    this.element = h("div.virtual", { tabindex: 0, onscroll: () => this.draw(), ...attributes }, this.lines);
    new ResizeObserver(() => this.draw()).observe(this.element);
  }

  get pageSize() {
    return Math.max(1, Math.floor(this.element.clientHeight / this.lineHeight) - 1);
  }

  reset(count = this.count) {
    this.count = count;
    this.lines.style.height = `${count * this.lineHeight}px`;
    this.lines.style.paddingTop = 0;
    this.lines.replaceChildren();
    this.draw();
  }

  /** Scrolls only if the line is out of sight: as little as it can, or with `jump` to the upper third. */
  reveal(index, jump = false) {
    const { scrollTop, clientHeight } = this.element;
    const top = index * this.lineHeight;
    const nearest = Math.min(top, Math.max(scrollTop, top + this.lineHeight - clientHeight));
    if (nearest !== scrollTop) this.element.scrollTop = jump ? top - clientHeight / 3 : nearest;
    this.draw();
  }

  draw() {
    const top = Math.floor(this.element.scrollTop / this.lineHeight);
    const first = Math.max(0, top - SPARE_LINES);
    const end = Math.min(this.count, top + this.pageSize + SPARE_LINES);
    // Lines that stay in sight are left alone, which keeps a selection of text.
    const kept = [...this.lines.children].filter((line, offset) => {
      const stays = this.first + offset >= first && this.first + offset < end;
      if (!stays) line.remove();
      return stays;
    });
    const keptFrom = kept.length ? Math.max(first, this.first) : first;
    for (let index = keptFrom - 1; index >= first; index--) this.lines.prepend(this.render(index));
    for (let index = keptFrom + kept.length; index < end; index++) this.lines.append(this.render(index));
    this.first = first;
    this.lines.style.paddingTop = `${first * this.lineHeight}px`;
  }
}

export function clamp(value, low, high) {
  return Math.max(low, Math.min(high, value));
}
