// The list of a saved batch's episodes.

import { h } from "./dom.js";
import { histogram } from "./histogram.js";
import { link } from "./route.js";
import { Table } from "./table.js";
import { decimal, whole } from "./text.js";
import { advantageBar, badge, figure, largestAdvantage, statusFilters } from "./widgets.js";

const METRIC_COLUMNS = 2;

export function episodesView(app) {
  const { episodes, summary } = app.source;
  const table = new Table(app, {
    noun: "episode",
    items: episodes,
    columns: episodeColumns(episodes, summary),
    href: ({ episode }) => link({ episode }),
    example: "status=ok reward<0.5 turns>=3 forks>0",
    empty: "This batch has no episodes.",
  });
  const rewards = episodes.map((episode) => episode.reward).filter((reward) => reward !== null);
  const pick = (low, high) =>
    table.filter("reward", low === high ? `reward=${low}` : `reward>=${low} reward<=${high}`);
  const overview = h("div.overview", statusFilters(table), batchFigures(summary), histogram(rewards, pick));
  return {
    title: "Episodes",
    content: [overview, table.element],
    keys: table.keys,
    mounted: () => table.mounted(),
  };
}

function batchFigures(summary) {
  return [
    "reward/mean" in summary && [
      figure("mean reward", [
        decimal(summary["reward/mean"]),
        h("small", ` ± ${decimal(summary["reward/std"])}`),
      ]),
      figure("mixed groups", [
        whole(summary["groups/mixed"]),
        h("small", ` of ${whole(summary["groups/scored"])}`),
      ]),
    ],
    figure("trained tokens", [
      whole(summary["tokens/trained"]),
      h("small", ` of ${whole(summary["tokens/total"])}`),
    ]),
    figure("forks", whole(summary.forks)),
    figure("cut replies", whole(summary.truncations)),
  ];
}

function episodeColumns(episodes, summary) {
  const largest = largestAdvantage(episodes);
  const metrics = Object.keys(summary).filter((name) => name.startsWith("metrics/"));
  return [
    { name: "episode", width: "76px", show: String },
    { name: "sample", width: "72px", show: String },
    { name: "status", width: "88px", text: true, show: badge },
    { name: "reward", width: "76px", show: decimal },
    { name: "advantage", width: "136px", show: (value) => advantageBar(value, largest) },
    ...metrics.map((name, index) => metricColumn(name.slice("metrics/".length), index < METRIC_COLUMNS)),
    { name: "turns", width: "60px" },
    { name: "forks", width: "60px", show: (value) => (value ? whole(value) : "") },
    { name: "tokens", width: "92px" },
    { name: "trained", width: "84px" },
    { name: "seconds", width: "80px", show: (value) => value?.toFixed(1) },
    { name: "prompt", width: "minmax(120px, 1fr)", text: true },
    { name: "outcome", width: "minmax(120px, 1fr)", text: true },
    { name: "session_id", text: true },
  ];
}

function metricColumn(metric, visible) {
  const value = ({ metrics }) => (Object.hasOwn(metrics, metric) ? metrics[metric] : null);
  return { name: `metrics/${metric}`, label: metric, width: visible && "88px", value, show: decimal };
}
