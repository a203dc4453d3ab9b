// Finds text in a row. The browser's own search sees only the lines on screen.

import { fill, h } from "./dom.js";
import { whole } from "./text.js";

export class Finder {
  /** `place()` gives the current `{ row, cursor }`. `onMove(hit)` gets the tokens of a match, or null. */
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

  get hits() {
    return this.input.value ? this.place().row.spelling.find(this.input.value) : [];
  }

  /** Counts the matches, and stays where it is. */
  recount(hits = this.hits) {
    const number = hits.findIndex(({ start }) => start === this.place().cursor) + 1;
    const found = number ? `${whole(number)} of ${whole(hits.length)}` : `${whole(hits.length)} found`;
    fill(this.count, this.input.value && (hits.length ? found : "no match"));
  }

  /** Goes to the match after the cursor, before it, or with 0 from it on. It wraps around. */
  find(direction) {
    const { cursor } = this.place();
    const { hits } = this;
    const hit =
      direction < 0
        ? (hits.findLast(({ start }) => start < cursor) ?? hits.at(-1))
        : (hits.find(({ start }) => start >= cursor + direction) ?? hits[0]);
    this.onMove(hit ?? null);
    this.recount(hits);
  }
}
