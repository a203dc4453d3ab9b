// Finds text in a row. The browser's own search sees only the lines on screen.

import { fill, h } from "./dom.js";
import { whole } from "./text.js";

export class Finder {
  /** `place()` gives the current `{ row, cursor }`. */
  constructor(place, onMove) {
    Object.assign(this, { place, onMove });
    this.input = h("input", {
      type: "search",
      placeholder: "Find in row",
      "aria-label": "Find in row",
      spellcheck: false,
      oninput: () => this.find(0),
      onkeydown: (event) => event.key === "Enter" && this.find(event.shiftKey ? -1 : 1),
    });
    this.count = h("small", { role: "status" });
    this.element = h("div.finder", this.count, this.input);
  }

  /** Goes to the match after the cursor, before it, or with 0 from it on. It wraps around. */
  find(direction) {
    if (!this.input.value) return fill(this.count);
    const { row, cursor } = this.place();
    const hits = row.find(this.input.value);
    if (!hits.length) return fill(this.count, "no match");
    const hit =
      direction < 0
        ? (hits.findLast((position) => position < cursor) ?? hits.at(-1))
        : (hits.find((position) => position >= cursor + direction) ?? hits[0]);
    fill(this.count, `${whole(hits.indexOf(hit) + 1)} of ${whole(hits.length)}`);
    return this.onMove(hit);
  }
}
