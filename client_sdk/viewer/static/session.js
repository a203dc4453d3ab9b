// The page of one live session.

import { bookmarkExplorer, trackUnfolding } from "./bookmark.js";
import { GUESSED, detailView } from "./detail.js";
import { h } from "./dom.js";
import { rowsOf, turnsOf } from "./row.js";
import { localTime, splitMetadata } from "./sessions.js";
import { SessionWatch } from "./watch.js";
import { facts, panel } from "./widgets.js";

const ONLY_IDS = { pieces: {}, special_ids: [] };

/** `loaded` is from `LiveGateway.session`. */
export function sessionView({ source, route }, loaded) {
  const { session, turn } = route.params;
  const { trajectories, vocabulary, model, dropped, main_guessed: guessed, after: summary } = loaded;
  const { place, metadata } = splitMetadata(summary.metadata);
  const rows = rowsOf(trajectories, vocabulary ?? ONLY_IDS);
  const turns = turnsOf(rows);
  const watch = new SessionWatch(source, loaded, turns.size);
  const notes = [
    guessed && GUESSED,
    !vocabulary && rows.length > 0 && whyOnlyIds(loaded),
    turn && !turns.has(turn) && `This session has no turn ${turn}.`,
  ];
  const view = detailView(route, rows, {
    title: `Session ${session}`,
    totals: { incidents: loaded.incidents },
    heading: [watch.figures, notes.map((note) => note && h("p.note", note)), watch.news],
    aside: [
      panel(
        "Session",
        facts({ ...place, model, created: localTime(summary.created_at), dropped }),
        watch.details,
      ),
      panel("Metadata", facts(metadata)),
    ],
  });
  return Object.assign(view, { watch }, view.explorer && keepingPlace(view.explorer));
}

function keepingPlace(explorer) {
  const unfolded = trackUnfolding(explorer.element);
  return { bookmark: () => bookmarkExplorer(explorer, unfolded), restore: (bookmark) => bookmark(explorer) };
}

function whyOnlyIds({ before, after, model }) {
  const reason =
    (before.vocabulary_id ?? after.vocabulary_id)
      ? `this session was recorded with a tokenizer that the gateway does not have now (its model was ${model})`
      : "a replica of an earlier release answered, which does not say what tokenizer the session has";
  return `Tokens are shown as ids: ${reason}. Press m to read the messages.`;
}
