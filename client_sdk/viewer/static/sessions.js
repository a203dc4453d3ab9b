// The list of a gateway's sessions.

import { bookmarkTable } from "./bookmark.js";
import { h } from "./dom.js";
import { link } from "./route.js";
import { Table } from "./table.js";
import { asText, whole } from "./text.js";
import { badge, figure, statusFilters } from "./widgets.js";

const METADATA_CHARS = 300;
const METADATA_KEY = "rollout_gateway";

/** The list is a snapshot, begun at `listedAt`. */
export function sessionsView(app, sessions, listedAt) {
  const items = sessions.map(sessionListing);
  const hasRuns = items.some((item) => item.run);
  const table = new Table(app, {
    noun: "session",
    items,
    columns: [
      { name: "session", width: "290px", text: true, show: (id) => h("code", id) },
      { name: "status", width: "100px", text: true, show: badge },
      { name: "run", width: hasRuns && "130px", text: true },
      { name: "sample", width: hasRuns && "72px", show: (value) => value },
      { name: "repeat", width: hasRuns && "72px", show: (value) => value },
      { name: "created", width: "180px", show: localTime },
      { name: "turns", width: "70px" },
      { name: "forks", width: "70px", show: (value) => (value ? whole(value) : "") },
      { name: "tokens", width: "90px" },
      { name: "sampled", width: "90px" },
      {
        name: "metadata",
        width: "minmax(120px, 1fr)",
        text: true,
        show: (text) => text.slice(0, METADATA_CHARS),
      },
    ],
    href: ({ session }) => link({ session }),
    example: "status=active turns>=3 forks>0",
    order: "-created",
    empty:
      "No sessions. The SDK deletes each once it has its rows; see those with `show BATCH --html FILE`.",
  });
  const total = (name) => whole(table.items.reduce((sum, item) => sum + item[name], 0));
  const figures = [figure("turns", total("turns")), figure("sampled tokens", total("sampled"))];
  const asOf = figure("listed at (r refreshes)", localTime(listedAt));
  const overview = h("div.overview", statusFilters(table), figures, figure("forks", total("forks")), asOf);
  return {
    title: "Sessions",
    content: [overview, table.element],
    keys: table.keys,
    mounted: () => table.mounted(),
    bookmark: () => bookmarkTable(table),
    restore: (bookmark) => bookmark(table),
  };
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
    metadata: Object.entries(metadata)
      .map(([name, value]) => `${name}: ${asText(value)}`)
      .join(", "),
  };
}

export function localTime(seconds) {
  // Swedish dates are in ISO order.
  return new Date(seconds * 1000).toLocaleString("sv");
}
