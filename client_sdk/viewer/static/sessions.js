// The list of a gateway's sessions.

import { bookmarkTable } from "./bookmark.js";
import { unlessZero } from "./columns.js";
import { h } from "./dom.js";
import { Table } from "./table.js";
import { asText, whole } from "./text.js";
import { badge, figure, statusFilters } from "./widgets.js";

const METADATA_KEY = "rollout_gateway";
const LOCAL_TIME = /^(\d{4}-\d\d-\d\d)(?:[ T](\d\d:\d\d(?::\d\d)?))?$/;

export function sessionList(sessions) {
  const items = sessions.map(sessionListing);
  const ofRuns = { rank: 3, isQuiet: !items.some((item) => item.run) };
  return {
    noun: "session",
    key: "session",
    items,
    columns: [
      {
        name: "session",
        width: innerWidth < 1000 ? 130 : 290,
        rank: 0,
        text: true,
        show: (id) => h("code", id),
      },
      { name: "status", width: 96, rank: 1, text: true, isUncut: true, show: badge },
      { name: "run", width: 130, ...ofRuns, rank: 5, text: true },
      { name: "sample", width: 68, ...ofRuns, show: (value) => value },
      { name: "repeat", width: 68, ...ofRuns, show: (value) => value },
      { name: "created", width: 160, rank: 2, format: localTime, read: fromLocalTime, takes: "a date" },
      { name: "turns", width: 56, rank: 1 },
      { name: "forks", width: 56, rank: 2, show: unlessZero },
      { name: "tokens", width: 84, rank: 4 },
      { name: "sampled", width: 84, rank: 4 },
      { name: "metadata", width: 100, grows: true, rank: 1, text: true, value: (item) => item.described },
    ],
    example: "status=active turns>=3 metadata/KEY=value",
    order: "-created",
    empty: "No sessions. The SDK deletes each once it has its rows; see those with `show BATCH --html FILE`.",
  };
}

/** The list is a snapshot, begun at `listedAt`. */
export function sessionsView(app, sessions, listedAt) {
  app.trail.sessions = sessions;
  const table = new Table(app, sessionList(sessions));
  const total = (name) => whole(table.items.reduce((sum, item) => sum + item[name], 0));
  const figures = [figure("turns", total("turns")), figure("sampled tokens", total("sampled"))];
  figures.push(figure("forks", total("forks")), figure("listed at (r refreshes)", localTime(listedAt)));
  const view = table.view("Sessions", h("div.overview.figures", statusFilters(table), figures));
  return Object.assign(view, {
    bookmark: () => bookmarkTable(table),
    restore: (bookmark) => bookmark(table),
  });
}

/** The session's place in a batch, and the rest. Anything else under the SDK's key stays in the rest. */
export function splitMetadata(all) {
  const { [METADATA_KEY]: given, ...metadata } = all;
  const { run, sample, repeat, ...more } = given ?? {};
  if (typeof run !== "string" || ![sample, repeat].every(Number.isInteger))
    return { place: {}, metadata: all };
  if (Object.keys(more).length) metadata[METADATA_KEY] = more;
  return { place: { run, sample, repeat }, metadata };
}

function sessionListing(summary) {
  const { place, metadata } = splitMetadata(summary.metadata);
  return {
    ...summary,
    run: "",
    ...place,
    session: summary.session_id,
    created: summary.created_at,
    tokens: summary.context_tokens + summary.sampled_tokens,
    sampled: summary.sampled_tokens,
    described: Object.entries(metadata)
      .map(([name, value]) => `${name}: ${asText(value)}`)
      .join(", "),
  };
}

export function localTime(seconds) {
  // Swedish dates are in ISO order.
  return new Date(seconds * 1000).toLocaleString("sv");
}

function fromLocalTime(text) {
  const [, day, time = "00:00"] = text.match(LOCAL_TIME) ?? [];
  return day && Date.parse(`${day}T${time}`) / 1000;
}
