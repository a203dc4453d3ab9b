// Loads the live view that the URL names. What is on screen stays until there is something better to show.
// A live view may have `bookmark()`, whose result the view that replaces it gets in `restore(bookmark)`.
// One that `isPlaceholder` has no data, so it gives way to an error.

import { fill, h } from "./dom.js";
import { SILENCE_SECONDS } from "./request.js";
import { sessionView } from "./session.js";
import { sessionsView } from "./sessions.js";
import { whole } from "./text.js";
import { unlockView } from "./unlock.js";
import { failureView } from "./widgets.js";

const RETRY_MS = 3000;
const LONGEST_SILENCE_SECONDS = 60;

export class LiveLoader {
  notice = h("div.notice");

  constructor(app) {
    this.app = app;
    document.body.append(this.notice);
  }

  /** For a new address. */
  open() {
    this.bookmark = null;
    this.progress = h("p", "Loading…");
    const { steps, listLink } = this.app.trail;
    const back = steps.length > 0 && h("a", { href: listLink }, "Back to the list");
    const content = h("div.empty.loading", this.progress, back);
    this.app.mount({ title: "Loading", content, isPlaceholder: true });
    fill(this.notice);
    this.load();
  }

  refresh() {
    fill(this.notice, h("p.loading", { role: "status" }, "Waiting for the gateway…"));
    this.load();
  }

  /** Calls off any load under way, so a late answer never replaces a newer view. */
  async load(failures = 0) {
    clearTimeout(this.retry);
    this.loading?.abort();
    const { signal } = (this.loading = new AbortController());
    // A busy gateway can need longer to begin a large answer, so each retry waits longer.
    const seconds = Math.min(SILENCE_SECONDS * (failures + 1), LONGEST_SILENCE_SECONDS);
    try {
      const build = await this.fetched({ signal, seconds });
      if (!signal.aborted) this.replaceView(build());
    } catch (error) {
      if (signal.aborted) return;
      if (error.isTransient) this.retry = setTimeout(() => this.load(failures + 1), RETRY_MS);
      this.report(error);
    }
  }

  /** A function that builds the view. */
  async fetched(call) {
    const { app } = this;
    const { session } = app.route.params;
    if (session !== undefined) {
      const loaded = await app.source.session(session, call);
      return () => sessionView(app, loaded);
    }
    const listedAt = Date.now() / 1000;
    const onProgress = (count) => fill(this.progress, `Loaded ${whole(count)} sessions…`);
    const sessions = await app.source.sessions(call, onProgress);
    return () => sessionsView(app, sessions, listedAt);
  }

  report(error) {
    const message = error.isTransient ? `${error.message} Trying again…` : error.message;
    if (error.status === 401) return this.replaceView(unlockView(this.app));
    if (this.app.view.isPlaceholder)
      return this.replaceView({ ...failureView(message, this.app.trail.listLink), isPlaceholder: true });
    this.app.view.watch?.poll();
    const dismiss = h("button.quiet", { onclick: () => fill(this.notice) }, "Dismiss");
    return fill(this.notice, h("p", h("span.error", { role: "alert" }, message), dismiss));
  }

  /** The bookmark is taken only now, since the reader may have moved on while the answer came. */
  replaceView(view) {
    this.bookmark = this.app.view.bookmark?.() ?? this.bookmark;
    const { ariaLabel: field, selectionStart, selectionEnd } = document.activeElement;
    fill(this.notice);
    this.app.mount(view);
    if (this.bookmark) view.restore?.(this.bookmark);
    const input = [...this.app.main.querySelectorAll("input")].find(
      (one) => field && one.ariaLabel === field,
    );
    input?.focus({ preventScroll: true });
    input?.setSelectionRange(selectionStart, selectionEnd);
  }
}
