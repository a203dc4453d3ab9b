// The way from a list to what is open. An address keeps the parameters of the views that it was opened
// from, as in `#list=groups&sort=mean&group=2&episode=7`, so the way back survives a reload. A group that
// was opened from an episode names that episode in `from`, as in `#sort=reward&from=5&group=2&episode=7`.

import { h } from "./dom.js";
import { episodeList } from "./episodes.js";
import { groupList } from "./groups.js";
import { arrange } from "./query.js";
import { link } from "./route.js";
import { sessionList } from "./sessions.js";

const STEP_TITLES = { from: "Episode", group: "Group" };

export class Trail {
  /** By the link to a list, how far it was scrolled. */
  scrolls = new Map();
  /** The view of the group that was last on screen. */
  lastGroup = null;
  /** As they were last listed. */
  sessions = null;

  constructor(app) {
    this.app = app;
  }

  get params() {
    return this.app.route.params;
  }

  /** The parameters that name what is open, outermost first. */
  get steps() {
    const saved = "group" in this.params ? ["from", "group", "episode"] : ["episode"];
    return (this.app.isLive ? ["session"] : saved).filter((name) => name in this.params);
  }

  get inGroups() {
    return !this.app.isLive && (this.params.list === "groups" || this.steps[0] === "group");
  }

  get listLink() {
    return link(this.upTo(0));
  }

  /** The parameters of the list and of the first `depth` steps. */
  upTo(depth) {
    const { filter, sort } = this.params;
    const steps = this.steps.slice(0, depth).map((name) => [name, this.params[name]]);
    return { list: this.inGroups ? "groups" : null, filter, sort, ...Object.fromEntries(steps) };
  }

  /** The link that opens something from the current view. */
  into(name, key) {
    return link({ ...this.upTo(this.steps.length), [name]: key });
  }

  /** The link back to the view at `depth`, placed at what was opened from it. */
  backTo(depth) {
    if (this.steps[depth - 1] === "from") return link({ ...this.upTo(0), episode: this.params.from });
    return link({ ...this.upTo(depth), at: this.params[this.steps[depth]] });
  }

  groupLink(group) {
    if (this.params.group === String(group)) return this.backTo(this.steps.length - 1);
    const { episode } = this.params;
    return link({ ...this.upTo(0), from: episode, group, at: episode });
  }

  get keys() {
    const depth = this.steps.length - 1;
    if (depth < 0) return [];
    const outer = this.steps[depth - 1];
    const place = outer === "group" ? "group" : "list";
    const back = outer === "from" ? "episode" : place;
    return [
      [["n"], `Next in the ${place}`, () => this.step(1)],
      [["p"], `Previous in the ${place}`, () => this.step(-1)],
      [["Escape", "u"], `Back to the ${back}`, () => this.app.route.go(this.backTo(depth))],
    ];
  }

  async step(by) {
    const { route } = this.app;
    const name = this.steps.at(-1);
    const keys = await this.neighbours(name).then(
      (items) => items.map((item) => String(item[name])),
      // The list says why it cannot be loaded.
      () => route.go(this.backTo(0)),
    );
    const place = keys?.indexOf(route.params[name]) ?? -1;
    if (route === this.app.route && place >= 0 && keys[place + by])
      route.go(link({ ...this.upTo(this.steps.length - 1), [name]: keys[place + by] }));
  }

  async neighbours(name) {
    const { source } = this.app;
    const outer = this.steps.at(-2);
    if (outer === "group") return source.groups[this.params.group].episodes;
    // The filter and the order in the address are those of the episodes.
    if (outer === "from") return source.groups;
    if (name === "session")
      this.sessions ??= await source.sessions({ signal: new AbortController().signal }, () => {});
    const lists = { episode: episodeList, group: groupList, session: () => sessionList(this.sessions) };
    return arrange(lists[name](source), this.params).shown;
  }

  /** A tab for each list. The current one leads back, through what was opened on the way. */
  crumbs() {
    const crumb = (name, depth) =>
      h("a.crumb", { href: this.backTo(depth + 1) }, `${STEP_TITLES[name]} ${this.params[name]}`);
    const tab = (label, start, isCurrent) => {
      const href = isCurrent && this.steps.length ? this.backTo(0) : start;
      const crumbs = isCurrent && this.steps.slice(0, -1).map(crumb);
      return [h("a", { href, "aria-current": isCurrent }, label), crumbs];
    };
    if (this.app.isLive) return tab("Sessions", "#", true);
    return [tab("Episodes", "#", !this.inGroups), tab("Groups", link({ list: "groups" }), this.inGroups)];
  }
}
