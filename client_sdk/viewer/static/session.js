// The page of one live session.

import { GUESSED, detailView } from "./detail.js";
import { fill, h } from "./dom.js";
import { link } from "./route.js";
import { rowsOf, turnsOf } from "./row.js";
import { localTime, splitMetadata } from "./sessions.js";
import { counted } from "./text.js";
import { badge, facts, panel } from "./widgets.js";

const POLL_MS = 3000;

export async function sessionView(app) {
  const { source, route } = app;
  const { session } = route.params;
  const summary = await source.summary(session);
  const { trajectories, model, dropped, incidents, limit, main_guessed: guessed } = await source.rows(session);
  const { place, metadata } = splitMetadata(summary.metadata);
  const created = localTime(summary.created_at);
  const news = h("p.note", { role: "status" });
  const rows = rowsOf(trajectories, await source.vocabulary(model));
  if (summary.status === "active") watch(app, route, { ...summary, turns: turnsOf(rows).size }, news);
  return detailView(route, rows, {
    title: `Session ${session}`,
    self: link({ session }),
    heading: [badge(summary.status), guessed && h("p.note", GUESSED), news],
    aside: [
      panel("Session", facts({ ...place, model, created, incidents, limit, dropped })),
      panel("Metadata", facts(metadata)),
    ],
  });
}

/** Says what has changed, but never moves what somebody is reading. */
async function watch(app, route, shown, news) {
  for (let status = shown.status; status === "active";) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    if (app.route !== route) return;
    if (document.hidden) continue;
    try {
      const now = await app.source.summary(shown.session_id);
      status = now.status;
      const changes = [
        now.turns > shown.turns && counted(now.turns - shown.turns, "new turn"),
        status !== "active" && `Now ${status}`,
      ];
      fill(news, changes.some(Boolean) && `${changes.filter(Boolean).join(". ")}. Press r to refresh.`);
    } catch (error) {
      fill(
        news,
        error.status === 404
          ? "This session is gone from the gateway. This is its last view."
          : error.message,
      );
      if (error.status < 500) return;
    }
  }
}
