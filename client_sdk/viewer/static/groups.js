// The list of a saved batch's groups.

import { magnitudeOf, oneOfEach, unlessZero, widest, columnWidth } from "./columns.js";
import { h } from "./dom.js";
import { incidentCount, promptColumn } from "./episodes.js";
import { Table } from "./table.js";
import { decimal, denoised, signed, whole } from "./text.js";
import { clamp } from "./virtual.js";
import { isNotable, largestAdvantage } from "./widgets.js";

const MOST_CHIPS = 8;
const NARROWEST_CHIP_PX = 94;
const CHIP_GAP_PX = 4;
// For the count of those left out, and the table's margins.
const BESIDE_CHIPS_PX = 100;

export function groupsOf(episodes, means) {
  const members = Map.groupBy(episodes, (episode) => episode.group_id).values();
  return Array.from(members, (episodes, group) => {
    const rewards = episodes.map((episode) => episode.reward).filter((reward) => reward !== null);
    rewards.sort((a, b) => a - b);
    return {
      group,
      sample: episodes[0].sample,
      prompt: episodes.find((episode) => episode.prompt)?.prompt ?? "",
      episodes: episodes.toSorted((a, b) => (a.reward === null) - (b.reward === null) || b.reward - a.reward),
      is_cut: episodes.some((episode) => episode.prompt_is_cut),
      scored: rewards.length,
      mean: means[group],
      spread: rewards.length ? denoised(rewards.at(-1) - rewards[0]) : null,
    };
  });
}

export function groupList(source) {
  const { episodes, groups } = source;
  const largest = largestAdvantage(episodes);
  const longest = groups.reduce((most, group) => Math.max(most, group.episodes.length), 0);
  const ofAny = (name) => ({
    name,
    text: true,
    value: (group) => [...new Set(group.episodes.flatMap((episode) => episode[name] ?? []))].sort(),
  });
  const total = (name, count) => ({
    name,
    width: 96,
    rank: 4,
    isQuiet: !episodes.some(count),
    value: (group) => group.episodes.reduce((sum, episode) => sum + count(episode), 0),
    show: unlessZero,
  });
  const hasStops = episodes.some(({ stop, status }) => isNotable(stop, status));
  const columns = [
    { name: "group", width: 60, rank: 0, show: String },
    { name: "sample", width: 68, rank: 3, show: String },
    { name: "scored", width: 68, rank: 3 },
    { name: "mean", width: 72, rank: 1, format: decimal },
    { name: "spread", width: 72, rank: 1, format: decimal },
    ofAny("status"),
    { ...ofAny("stop"), width: 170, rank: 4, isUncut: true, isQuiet: !hasStops },
    ofAny("agents"),
    { ...total("main_guessed", (episode) => episode.main_guessed), label: "guessed" },
    total("incidents", incidentCount),
    {
      name: "attempts",
      value: (group) => group.episodes.reduce((most, one) => Math.max(most, one.attempts), 1),
    },
    promptColumn(source),
  ];
  const taken = columns
    .filter(({ width, isQuiet }) => width && !isQuiet)
    .reduce((sum, column) => sum + columnWidth(column, groups), BESIDE_CHIPS_PX);
  const lengthOf = ({ status, reward, advantage }) => status + magnitudeOf(reward) + magnitudeOf(advantage);
  const examples = oneOfEach(episodes, lengthOf).map((episode) => chip(episode, largest));
  const width = Math.max(NARROWEST_CHIP_PX, widest(examples));
  const room = clamp(Math.floor((innerWidth - taken) / (width + CHIP_GAP_PX)), 2, MOST_CHIPS);
  columns.splice(columns.findIndex(({ name }) => name === "spread") + 1, 0, {
    name: "episodes",
    label: "reward and advantage",
    width: clamp(longest, 2, room) * (width + CHIP_GAP_PX) + (longest > room ? 76 : 20),
    rank: 2,
    value: (group) => group.episodes.length,
    show: (_, group) => h("div.chips", { "--chip": `${width}px` }, chips(group.episodes, largest, room)),
  });
  return {
    noun: "group",
    key: "group",
    items: groups,
    columns,
    cutOff: source.text_chars,
    example: "spread>0 mean<0.5",
    empty: "This batch has no groups.",
  };
}

export function groupsView(app) {
  return new Table(app, groupList(app.source)).view("Groups");
}

/** Of a large group, the best and the worst. */
function chips(episodes, largest, room) {
  const chipsOf = (some) => some.map((episode) => chip(episode, largest));
  if (episodes.length <= room) return chipsOf(episodes);
  const [best, worst] = [episodes.slice(0, Math.ceil(room / 2)), episodes.slice(-Math.floor(room / 2))];
  return [chipsOf(best), h("small", `${whole(episodes.length - room)} more`), chipsOf(worst)];
}

function chip({ episode, status, reward, advantage }, largest) {
  const shade = {
    "data-sign": Math.sign(advantage),
    "--size": advantage ? Math.abs(advantage) / largest : 0,
  };
  const unscored = status === "ok" ? "unscored" : status;
  const text = reward === null ? unscored : [decimal(reward), h("small", signed(advantage))];
  return h("span.chip", { title: `Episode ${episode}`, ...shade }, text);
}
