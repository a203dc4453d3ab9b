// The list of a saved batch's groups.

import { h } from "./dom.js";
import { link } from "./route.js";
import { Table } from "./table.js";
import { decimal, signed, whole } from "./text.js";
import { largestAdvantage } from "./widgets.js";

const CHIPS = 8;

export function groupsOf(episodes) {
  const members = Map.groupBy(episodes, (episode) => episode.group_id).values();
  return Array.from(members, (episodes, group) => {
    const rewards = episodes.map((episode) => episode.reward).filter((reward) => reward !== null);
    rewards.sort((a, b) => a - b);
    return {
      group,
      sample: episodes[0].sample,
      prompt: episodes.find((episode) => episode.prompt)?.prompt ?? "",
      episodes: episodes.toSorted((a, b) => (a.reward === null) - (b.reward === null) || b.reward - a.reward),
      scored: rewards.length,
      mean: rewards.length ? rewards.reduce((sum, reward) => sum + reward / rewards.length, 0) : null,
      spread: rewards.length ? rewards.at(-1) - rewards[0] : null,
    };
  });
}

export function groupsView(app) {
  const largest = largestAdvantage(app.source.episodes);
  const longest = app.source.groups.reduce((most, group) => Math.max(most, group.episodes.length), 0);
  const table = new Table(app, {
    noun: "group",
    items: app.source.groups,
    columns: [
      { name: "group", width: "68px", show: String },
      { name: "sample", width: "72px", show: String },
      { name: "scored", width: "72px" },
      { name: "mean", width: "76px", show: decimal },
      { name: "spread", width: "76px", show: decimal },
      {
        name: "episodes",
        label: "reward and advantage",
        width: `${Math.max(2, Math.min(longest, CHIPS)) * 98 + (longest > CHIPS ? 70 : 20)}px`,
        value: (group) => group.episodes.length,
        show: (_, group) => chips(group.episodes, largest),
      },
      { name: "prompt", width: "minmax(160px, 1fr)", text: true },
    ],
    href: ({ group }) => link({ group }),
    example: "spread>0 mean<0.5",
    empty: "This batch has no groups.",
  });
  return { title: "Groups", content: table.element, keys: table.keys, mounted: () => table.mounted() };
}

/** Of a large group, the best and the worst. */
function chips(episodes, largest) {
  const chip = ({ episode, status, reward, advantage }) => {
    const shade = {
      "data-sign": Math.sign(advantage),
      "--size": advantage ? Math.abs(advantage) / largest : 0,
    };
    const text =
      reward !== null
        ? [decimal(reward), h("small", signed(advantage))]
        : status === "ok"
          ? "unscored"
          : status;
    return h("span.chip", { title: `Episode ${episode}`, ...shade }, text);
  };
  if (episodes.length <= CHIPS) return h("div.chips", episodes.map(chip));
  const gap = h("small", `${whole(episodes.length - CHIPS)} more`);
  return h("div.chips", episodes.slice(0, CHIPS / 2).map(chip), gap, episodes.slice(-CHIPS / 2).map(chip));
}
