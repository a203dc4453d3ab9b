// Small parts that several views share.

import { h, longText } from "./dom.js";
import { quoted } from "./terms.js";
import { asText, signed, whole } from "./text.js";

export function badge(status) {
  return h("span.badge", { "data-status": status }, status);
}

/** Whether it says more than the status does. Batches of an earlier release have no stop reason. */
export function isNotable(stopReason, status) {
  return Boolean(stopReason) && stopReason !== { ok: "done", failed: "error", timeout: "timeout" }[status];
}

export function figure(label, value) {
  return h("div.figure", h("span", label), h("b", value));
}

/** The number, and a bar to either side of zero. */
export function advantageBar(value, largest) {
  const size = { "--size": value ? Math.abs(value) / largest : 0, "data-sign": Math.sign(value) };
  return h("span.advantage", size, signed(value), h("i"));
}

export function largestAdvantage(episodes) {
  return episodes.reduce((largest, episode) => Math.max(largest, Math.abs(episode.advantage)), 0);
}

/** One button for each status, which filters `table`. */
export function statusFilters(table) {
  const byStatus = Map.groupBy(table.items, (item) => item.status);
  return Array.from(byStatus, ([status, items]) =>
    h(
      "button.figure",
      { onclick: () => table.toggle("status", `status=${quoted(status)}`) },
      badge(status),
      h("b", whole(items.length)),
    ),
  );
}

/** A list of names and values, less those that are empty. */
export function facts(values) {
  const entries = Object.entries(values).map(([name, value]) => [
    name,
    value instanceof Node ? value : asText(value),
  ]);
  const given = entries.filter(([, value]) => !["", "null", "{}", "[]"].includes(value));
  const show = (value) => (value instanceof Node ? value : longText(value, 300));
  return (
    given.length > 0 &&
    h(
      "dl",
      given.map(([name, value]) => [h("dt", name), h("dd", show(value))]),
    )
  );
}

export function panel(title, ...content) {
  return content.flat().some(Boolean) && h("section.panel", h("h2", title), content);
}

export function failureView(message, listLink) {
  const content = h(
    "div.empty",
    h("p.error", { role: "alert" }, message),
    h("a", { href: listLink }, "Back to the list"),
  );
  return { title: "Error", content };
}
