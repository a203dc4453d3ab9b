// Keeps what the page says of a live session true. It never moves what somebody is reading.

import { fill, h } from "./dom.js";
import { incidentList, incidentsInWords } from "./ending.js";
import { localTime } from "./sessions.js";
import { counted } from "./text.js";
import { badge, facts, figure } from "./widgets.js";

const POLL_MS = 3000;
// The gateway logs each request that it refuses.
const POLL_AFTER_REFUSAL_MS = 15_000;

export class SessionWatch {
  figures = h("span.contents");
  /** The same trouble in words, for a panel. */
  details = h("div.contents");
  news = h("p.note", { role: "status" });

  /** `loaded` is from `LiveGateway.session`, and `turns` counts those in its rows. */
  constructor(source, { before, after, incidents, limit }, turns) {
    Object.assign(this, { source, shown: { ...after, turns: Math.max(before.turns, turns) } });
    this.trouble = { incidents, limit };
    this.summaryAtTrouble = before;
    this.accept(after);
  }

  start() {
    document.addEventListener("visibilitychange", this.onVisibilityChange);
    this.timer = setTimeout(() => this.poll(), POLL_MS);
  }

  stop() {
    document.removeEventListener("visibilitychange", this.onVisibilityChange);
    this.pause();
  }

  pause() {
    clearTimeout(this.timer);
    this.polling?.abort();
  }

  onVisibilityChange = () => {
    if (document.hidden) return this.pause();
    this.draw("checking", this.news.textContent);
    return this.poll();
  };

  async poll() {
    this.pause();
    const { signal } = (this.polling = new AbortController());
    const id = this.shown.session_id;
    let delay = POLL_MS;
    try {
      const now = await this.source.summary(id, { signal });
      this.accept(now);
      if (this.mayHaveOtherTrouble(now)) {
        this.trouble = await this.source.trouble(id, { signal });
        this.summaryAtTrouble = now;
        this.accept(now);
      }
    } catch (error) {
      if (signal.aborted) return;
      this.explain(error);
      if (!error.isTransient) delay = POLL_AFTER_REFUSAL_MS;
    }
    if (!document.hidden) this.timer = setTimeout(() => this.poll(), delay);
  }

  /** The gateway reads the whole session to tell. A new turn can only make good what stands. */
  mayHaveOtherTrouble(now) {
    const { incident_records: records, turns } = this.summaryAtTrouble;
    if (now.created_at !== this.shown.created_at) return false;
    if ((now.incident_records ?? records) !== records) return true;
    const { incidents = {}, limit } = this.trouble;
    return now.turns !== turns && Boolean(limit || Object.keys(incidents).length);
  }

  accept(now) {
    if (now.created_at !== this.shown.created_at)
      return this.draw("gone", "This session is gone, and another has its id. Press r to load that one.");
    this.heard = { status: now.status, at: Date.now() / 1000 };
    const added = now.turns - this.shown.turns;
    const changes = [
      added > 0 && counted(added, "new turn"),
      added < 0 && `The gateway has lost ${counted(-added, "turn")}`,
      now.status !== this.shown.status && `Now ${now.status}`,
    ].filter(Boolean);
    return this.draw(now.status, changes.length ? `${changes.join(". ")}. Press r to refresh.` : "");
  }

  explain(error) {
    if (error.code === "session_not_found")
      return this.draw(
        "gone",
        "This session is gone from the gateway: deleted or expired. This is its last view.",
      );
    const problem =
      error.status === 401 ? "The gateway asks for another key. Press r to enter it." : error.message;
    return this.draw(
      "unknown",
      `${problem} The session was ${this.heard.status} at ${localTime(this.heard.at)}.`,
    );
  }

  /** Only what has changed, so that a selection stays and a screen reader does not repeat itself. */
  draw(status, news) {
    const { incidents, limit } = this.trouble;
    const causes = incidentList(incidents);
    const figures = h(
      "span",
      badge(status),
      limit && figure("limit", limit),
      causes && figure("incidents", causes),
    );
    if (figures.textContent !== this.figures.textContent) {
      fill(this.figures, [...figures.children]);
      fill(this.details, facts({ limit, incidents: incidentsInWords(incidents) }));
    }
    if (news !== this.news.textContent) fill(this.news, news);
  }
}
