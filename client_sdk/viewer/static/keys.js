// Keyboard shortcuts. A binding is `[keys, what it does, action]`.

import { h } from "./dom.js";

const KEY_LABELS = { ArrowLeft: "←", ArrowRight: "→", ArrowUp: "↑", ArrowDown: "↓", Escape: "Esc" };
const SCROLLING_KEY = /^(Arrow(Up|Down)|Page(Up|Down)|Home|End)$/;

export function dispatchKey(event, bindings) {
  const { target, key } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  if (target.matches("input, select")) {
    if (key === "Escape") target.blur();
    return;
  }
  if (key === "Enter" && target.matches("a, button, summary")) return;
  if (SCROLLING_KEY.test(key) && target.matches("aside, pre.error")) return;
  const binding = bindings.find(([keys]) => keys.includes(key));
  if (!binding) return;
  event.preventDefault();
  binding[2]();
}

export function showKeys(bindings) {
  const entry = ([keys, label]) => [
    h(
      "dt",
      keys.map((key) => h("kbd", KEY_LABELS[key] ?? key)),
    ),
    h("dd", label),
  ];
  const close = h("button", { onclick: () => dialog.close() }, "Close");
  const dialog = h(
    "dialog",
    { onclose: () => dialog.remove() },
    h("h2", "Keys"),
    h("dl", bindings.map(entry)),
    close,
  );
  document.body.append(dialog);
  dialog.showModal();
}
