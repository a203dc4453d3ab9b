// The whole row in one strip: where it is trained, how unlikely its tokens were, where the weights change.

import { fill, h } from "./dom.js";
import { heat } from "./token.js";

const SLOTS = 600;

export class Minimap {
  constructor(onMove) {
    const onclick = ({ clientX }) => {
      const { left, width } = this.element.getBoundingClientRect();
      onMove(Math.floor(((clientX - left) / width) * this.row.length));
    };
    this.element = h("div.minimap", {
      onclick,
      title: "The whole row. A taller bar is a less likely token.",
    });
  }

  show(row, cursor) {
    if (row !== this.row) fill(this.element, chart(row), h("i"));
    this.row = row;
    this.element.style.setProperty("--at", (cursor + 0.5) / row.length);
  }
}

function chart(row) {
  const slots = Math.min(SLOTS, row.length);
  const slotOf = (position) => Math.floor((position * slots) / row.length);
  const peaks = new Map();
  for (let position = row.offset; position < row.length; position++) {
    if (!row.isTrained(position)) continue;
    peaks.set(slotOf(position), Math.max(peaks.get(slotOf(position)) ?? 0, heat(row.logprob(position))));
  }
  const spans = row.turns.flatMap((turn) => turn.weight_versions);
  const updates = spans.filter((span, index) => index > 0 && span.version !== spans[index - 1].version);
  const path = (name, parts) => h(`path.${name}`, { d: parts.join("") });
  return h(
    "svg",
    { viewBox: `0 0 ${slots} 10`, preserveAspectRatio: "none", "aria-hidden": true },
    path(
      "mask",
      Array.from(peaks.keys(), (slot) => `M${slot} 10h1v-1h-1z`),
    ),
    path(
      "heat",
      Array.from(peaks, ([slot, peak]) => `M${slot} 9h1v${-8 * peak}h-1z`),
    ),
    path(
      "update",
      updates.map((span) => `M${slotOf(span.start)} 0v10`),
    ),
  );
}
