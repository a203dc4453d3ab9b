// Asks for the admin key.

import { fill, h } from "./dom.js";

export function unlockView(app) {
  const problem = h("p.error", { role: "alert" }, app.source.key !== null && "The gateway refused that key.");
  app.source.key = null;
  // With no name, the field cannot be put into a URL.
  const input = h("input", { type: "password", id: "key", required: "", autocomplete: "off" });
  const submit = (event) => {
    event.preventDefault();
    if (/[^ -~]/.test(input.value.trim()))
      return fill(problem, "That is not a key: it has characters outside ASCII.");
    app.source.key = input.value.trim();
    fill(problem);
    return app.loader.refresh();
  };
  const form = h(
    "form.unlock",
    { onsubmit: submit },
    h("label", { for: "key" }, "Admin key"),
    h("p", "The value of ", h("code", "--admin-key"), ". Only this tab keeps it."),
    input,
    h("button.primary", "Open"),
    problem,
  );
  return { title: "Admin key", content: form, isPlaceholder: true, mounted: () => input.focus() };
}
