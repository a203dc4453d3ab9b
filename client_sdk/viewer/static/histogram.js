// The histogram of rewards. A bar is a button that picks its range.

import { h } from "./dom.js";
import { counted, decimal } from "./text.js";

const BINS = 21;

export function histogram(values, pick) {
  if (!values.length) return null;
  const sorted = values.toSorted((a, b) => a - b);
  const [low, high] = [sorted[0], sorted.at(-1)];
  const bins = Array.from({ length: BINS }, () => []);
  for (const value of sorted) {
    // Halved, since the difference of two doubles can overflow.
    const place = high > low ? (value / 2 - low / 2) / (high / 2 - low / 2) : 0.5;
    bins[Math.round(place * (BINS - 1))].push(value);
  }
  const tallest = Math.max(...bins.map((bin) => bin.length));
  return h(
    "div.histogram",
    { role: "group", "aria-label": "Rewards" },
    h(
      "div.bars",
      bins.map((bin) => (bin.length ? histogramBar(bin, tallest, pick) : h("span"))),
    ),
    h("div.axis", h("span", decimal(low)), h("span", "reward"), h("span", decimal(high))),
  );
}

function histogramBar(bin, tallest, pick) {
  const [low, high] = [bin[0], bin.at(-1)];
  const range = low === high ? decimal(low) : `${decimal(low)} to ${decimal(high)}`;
  const title = `${range}: ${counted(bin.length, "episode")}`;
  return h("button", { title, "--size": bin.length / tallest, onclick: () => pick(low, high) });
}
