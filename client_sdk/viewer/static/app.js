// Picks the view that the URL names, and draws the frame around it.
// A view is `{ title, content, keys?, mounted? }`.
// A live one may have a `watch`, which runs while it is on screen.

import { fill, h } from "./dom.js";
import { episodeView } from "./detail.js";
import { episodesView } from "./episodes.js";
import { groupView } from "./group.js";
import { groupsView } from "./groups.js";
import { dispatchKey, showKeys } from "./keys.js";
import { LiveGateway } from "./live.js";
import { LiveLoader } from "./loader.js";
import { Route, link } from "./route.js";
import { SavedBatch } from "./saved.js";
import { spelledOut } from "./text.js";
import { Trail } from "./trail.js";
import { failureView } from "./widgets.js";

export function start({ live }) {
  const app = new App(live);
  addEventListener("hashchange", () => app.show());
  addEventListener("keydown", (event) => dispatchKey(event, app.keys));
  addEventListener("click", () => app.route.flush(), { capture: true });
  app.show();
}

class App {
  trail = new Trail(this);
  view = {};

  constructor(isLive) {
    this.isLive = isLive;
    this.source = isLive ? new LiveGateway() : new SavedBatch();
    this.bar = h("header.bar");
    this.main = h("main");
    document.body.append(this.bar, this.main);
    this.loader = isLive && new LiveLoader(this);
  }

  show() {
    this.route?.flush();
    this.route = new Route();
    if (this.isLive) this.loader.open();
    else this.showSaved(this.route);
  }

  async showSaved(route) {
    this.view = {};
    fill(this.main, h("p.empty.loading", "Loading…"));
    try {
      const view = await this.build(route.params);
      if (route === this.route) this.mount(view);
    } catch (error) {
      if (route === this.route) this.mount(failureView(error.message, this.trail.listLink));
    }
  }

  async build(params) {
    await this.source.load();
    if ("episode" in params) return episodeView(this);
    if ("group" in params) return groupView(this);
    return params.list === "groups" ? groupsView(this) : episodesView(this);
  }

  mount(view) {
    this.view.watch?.stop();
    this.view = view;
    document.title = spelledOut(`${view.title} · ${this.source.title ?? "rollout-gateway"}`);
    this.drawBar();
    fill(this.main, view.content);
    view.mounted?.();
    view.watch?.start();
  }

  get keys() {
    return [
      ...(this.view.keys ?? []),
      ...this.trail.keys,
      this.isLive
        ? [["r"], "Refresh", () => this.loader.refresh()]
        : [["g"], "Groups", () => this.route.go(link({ list: "groups" }))],
      !this.isLive && [["e"], "Episodes", () => this.route.go("#")],
      [["t"], "Light or dark", switchTheme],
      [["?"], "These keys", () => showKeys(this.keys)],
    ].filter(Boolean);
  }

  drawBar() {
    const action = (label, onclick) => h("button.quiet", { onclick }, label);
    fill(
      this.bar,
      h("b", "rollout-gateway"),
      h("nav", this.trail.crumbs()),
      h("span.source", this.source.title),
      this.isLive && action("Refresh", () => this.loader.refresh()),
      this.isLive && this.source.key !== null && action("Forget key", () => this.forgetKey()),
      action("Theme", switchTheme),
      action("Keys", () => showKeys(this.keys)),
    );
  }

  forgetKey() {
    this.source.key = null;
    location.reload();
  }
}

function switchTheme() {
  const { style } = document.documentElement;
  const isDark = style.colorScheme
    ? style.colorScheme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
}
