// The list of a saved batch's episodes.

import { excerpt, unlessZero } from "./columns.js";
import { h } from "./dom.js";
import { incidentList } from "./ending.js";
import { histogram } from "./histogram.js";
import { exactly } from "./query.js";
import { Table } from "./table.js";
import { decimal, fixed, signed, whole } from "./text.js";
import { advantageBar, badge, figure, isNotable, largestAdvantage, statusFilters } from "./widgets.js";

const METRIC_COLUMNS = 2;

export function episodeList(source) {
  return {
    noun: "episode",
    key: "episode",
    items: source.episodes,
    columns: episodeColumns(source),
    cutOff: source.text_chars,
    example: "status=ok reward<0.5 turns>=3 forks>0",
    empty: "This batch has no episodes.",
  };
}

export function episodesView(app) {
  const { episodes, summary } = app.source;
  const table = new Table(app, episodeList(app.source));
  const rewards = episodes.map((episode) => episode.reward).filter((reward) => reward !== null);
  const pick = (...bounds) => {
    const [low, high] = bounds.map((bound) => exactly(bound, decimal));
    table.toggle("reward", low === high ? `reward=${low}` : `reward>=${low} reward<=${high}`);
  };
  const figures = [statusFilters(table), batchFigures(summary, table), histogram(rewards, pick)];
  return table.view("Episodes", h("div.overview.figures", figures));
}

/** The task, without the lines that every task of the batch begins with. */
export function promptColumn({ shared_prompt: shared }) {
  const show = (text) => excerpt(text && shared ? `… ${text.slice(shared.length)}` : text);
  return { name: "prompt", width: 130, grows: true, rank: 1, text: true, show };
}

function batchFigures(summary, table) {
  const filtering = (name, count) => {
    const onclick = () => table.toggle(name, `${name}>0`);
    return h("button.figure", { onclick }, h("span", name.replace("_", " ")), h("b", whole(count)));
  };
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
    filtering("forks", summary.forks),
    filtering("cut_replies", summary.truncations),
    "model_seconds/median" in summary &&
      figure("median seconds", [
        fixed(summary["model_seconds/median"], 1),
        h("small", " model "),
        fixed(summary["other_seconds/median"], 1),
        h("small", " other"),
      ]),
    summary.malformed_calls > 0 && filtering("malformed_calls", summary.malformed_calls),
    summary.main_guessed > 0 && filtering("main_guessed", summary.main_guessed),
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

function episodeColumns(source) {
  const { episodes, summary } = source;
  const largest = largestAdvantage(episodes);
  const quietUnless = (tells) => ({ isQuiet: !episodes.some(tells) });
  const varies = (name) => quietUnless((one) => String(one[name]) !== String(episodes[0][name]));
  const namesOf = (prefix) => Object.keys(summary).filter((name) => name.startsWith(prefix));
  const tenths = (value) => fixed(value, 1);
  return [
    { name: "episode", width: 68, rank: 0, show: String },
    { name: "sample", width: 68, rank: 4, show: String },
    { name: "status", width: 84, rank: 1, text: true, isUncut: true, show: badge },
    {
      name: "stop",
      width: 126,
      rank: 2,
      text: true,
      isUncut: true,
      ...quietUnless((one) => isNotable(one.stop, one.status)),
    },
    { name: "reward", width: 72, rank: 0.75, format: decimal },
    { name: "advantage", width: 132, rank: 2, format: signed, show: (value) => advantageBar(value, largest) },
    ...namesOf("metrics/").map(metricColumn),
    { name: "turns", width: 56, rank: 3 },
    { name: "rows", width: 56, isQuiet: true },
    { name: "forks", width: 56, rank: 4, show: unlessZero },
    { name: "cut_replies", label: "cut replies", width: 88, isQuiet: true },
    { name: "malformed_calls", label: "malformed calls", width: 120, isQuiet: true },
    { name: "tokens", width: 80, rank: 7 },
    { name: "trained", width: 76, rank: 6 },
    { name: "seconds", width: 76, rank: 5, format: tenths, show: timeSplit },
    { name: "model_seconds", label: "model s", width: 76, isQuiet: true, format: tenths },
    { name: "other_seconds", label: "other s", width: 76, isQuiet: true, format: tenths },
    { name: "agents", width: 150, rank: 4, text: true, ...varies("agents") },
    {
      name: "main_guessed",
      label: "main row",
      width: 80,
      rank: 3,
      ...quietUnless((one) => one.main_guessed),
      read: (text) => ({ true: 1, guessed: 1, false: 0 })[text.toLowerCase()],
      show: (isGuessed) => isGuessed === 1 && h("span.tag.cut", "guessed"),
    },
    {
      name: "incidents",
      width: 80,
      rank: 3,
      ...quietUnless(incidentCount),
      value: incidentCount,
      show: (count, { incidents }) => h("span", { title: incidentList(incidents) }, unlessZero(count)),
    },
    ...namesOf("incidents/").map((name) => ({
      name,
      value: ({ incidents }) => incidents[name.slice("incidents/".length)] ?? 0,
    })),
    {
      name: "attempts",
      width: 76,
      rank: 3,
      ...quietUnless((one) => one.attempts > 1),
      show: (count) => count > 1 && count,
    },
    promptColumn(source),
    { name: "outcome", width: 130, grows: true, rank: 2, text: true },
    { name: "session_id", text: true },
    { name: "run", text: true },
    { name: "repeat", width: 68, isQuiet: true },
  ];
}

function metricColumn(name, index) {
  const label = name.slice("metrics/".length);
  const value = ({ metrics }) => (Object.hasOwn(metrics, label) ? metrics[label] : null);
  return {
    name,
    label,
    width: 84,
    rank: 4 + 2 * index,
    isQuiet: index >= METRIC_COLUMNS,
    value,
    format: decimal,
  };
}

export function incidentCount({ incidents }) {
  return Object.values(incidents).reduce((sum, count) => sum + count, 0);
}

/** The seconds, over a bar whose dark part is the wait for the model. */
function timeSplit(seconds, { model_seconds: model, other_seconds: other }) {
  if (!(model + other > 0)) return fixed(seconds, 1);
  const title = `model ${fixed(model, 1)}, other ${fixed(other, 1)}`;
  return h("span.time-split", { title, "--size": model / (model + other) }, fixed(seconds, 1));
}
