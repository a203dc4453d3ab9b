// What is on screen is in the URL's fragment, so every view can be linked to.

// Browsers stop honouring a page that rewrites its URL at the pace of a held key.
const URL_DELAY_MS = 150;

export function link(params) {
  const set = Object.entries(params).filter(
    ([, value]) => value !== null && value !== undefined && value !== "",
  );
  return `#${new URLSearchParams(set)}`;
}

export class Route {
  constructor() {
    this.hash = location.hash;
    this.params = Object.fromEntries(new URLSearchParams(this.hash.slice(1)));
  }

  /** A whole number below `limit`, or null. */
  index(name, limit) {
    const text = this.params[name] ?? "";
    return /^\d+$/.test(text) && Number(text) < limit ? Number(text) : null;
  }

  /** Records a change within the view, with no new history entry. */
  update(changes) {
    Object.assign(this.params, changes);
    clearTimeout(this.timer);
    this.timer = setTimeout(() => this.flush(), URL_DELAY_MS);
  }

  flush() {
    clearTimeout(this.timer);
    if (location.hash !== this.hash) return;
    history.replaceState(null, "", link(this.params));
    this.hash = location.hash;
  }

  go(href) {
    this.flush();
    location.hash = href;
  }
}
