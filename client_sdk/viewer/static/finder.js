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

  /** Counts the matches, and stays where it is. */
  recount() {
    const { row, cursor } = this.place();
    if (this.input.value) this.showCount(row.find(this.input.value), cursor);
  }

  showCount(hits, position) {
    const number = hits.indexOf(position) + 1;
    const found = number ? `${whole(number)} of ${whole(hits.length)}` : `${whole(hits.length)} found`;
    fill(this.count, hits.length ? found : "no match");
  }

  /** Goes to the match after the cursor, before it, or with 0 from it on. It wraps around. */
  find(direction) {
    if (!this.input.value) return fill(this.count);
    const { row, cursor } = this.place();
    const hits = row.find(this.input.value);
    if (!hits.length) return this.showCount(hits, cursor);
    const hit =
      direction < 0
        ? (hits.findLast((position) => position < cursor) ?? hits.at(-1))
        : (hits.find((position) => position >= cursor + direction) ?? hits[0]);
    this.showCount(hits, hit);
    return this.onMove(hit);
  }
}
