// The list of a saved batch's episodes.

import { h } from "./dom.js";
import { histogram } from "./histogram.js";
import { link } from "./route.js";
import { Table } from "./table.js";
import { decimal, fixed, whole } from "./text.js";
import { advantageBar, badge, figure, isNotable, largestAdvantage, statusFilters } from "./widgets.js";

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
      passFigures(summary),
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
    "model_seconds/median" in summary &&
      figure("median seconds", [
        fixed(summary["model_seconds/median"], 1),
        h("small", " model "),
        fixed(summary["other_seconds/median"], 1),
        h("small", " other"),
      ]),
    summary.malformed_calls > 0 && figure("malformed calls", whole(summary.malformed_calls)),
    summary.main_guessed > 0 && figure("main guessed", whole(summary.main_guessed)),
    summary.earlier_attempts > 0 && figure("earlier attempts", whole(summary.earlier_attempts)),
  ];
}

/** For the least k and the greatest. */
function passFigures(summary) {
  const names = Object.keys(summary).filter((name) => name.startsWith("pass@"));
  return names
    .filter((_, index) => index === 0 || index === names.length - 1)
    .map((name) => figure(name, decimal(summary[name])));
}

function episodeColumns(episodes, summary) {
  const largest = largestAdvantage(episodes);
  const hasStops = episodes.some(({ stop, status }) => isNotable(stop, status));
  const metrics = Object.keys(summary).filter((name) => name.startsWith("metrics/"));
  return [
    { name: "episode", width: "76px", show: String },
    { name: "sample", width: "72px", show: String },
    { name: "status", width: "88px", text: true, show: badge },
    { name: "stop", width: hasStops && "132px", text: true },
    { name: "reward", width: "76px", show: decimal },
    { name: "advantage", width: "136px", show: (value) => advantageBar(value, largest) },
    ...metrics.map((name, index) => metricColumn(name.slice("metrics/".length), index < METRIC_COLUMNS)),
    { name: "turns", width: "60px" },
    { name: "forks", width: "60px", show: (value) => (value ? whole(value) : "") },
    { name: "tokens", width: "92px" },
    { name: "trained", width: "84px" },
    { name: "seconds", width: "80px", show: (value) => fixed(value, 1) },
    { name: "prompt", width: "minmax(120px, 1fr)", text: true },
    { name: "outcome", width: "minmax(120px, 1fr)", text: true },
    { name: "session_id", text: true },
    { name: "run", text: true },
    { name: "repeat" },
    { name: "main_guessed" },
  ];
}

function metricColumn(metric, visible) {
  const value = ({ metrics }) => (Object.hasOwn(metrics, metric) ? metrics[metric] : null);
  return { name: `metrics/${metric}`, label: metric, width: visible && "88px", value, show: decimal };
}
