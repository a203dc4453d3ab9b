// The episodes of one group side by side, best first.

import { fill, h, longText, paged } from "./dom.js";
import { imagesByPart } from "./images.js";
import { messageList } from "./messages.js";
import { link } from "./route.js";
import { counted, decimal } from "./text.js";
import { advantageBar, badge, figure, isNotable, largestAdvantage } from "./widgets.js";

const COLUMNS_AT_ONCE = 16;

export async function groupView(app) {
  const { groups } = app.source;
  const group = groups[app.route.index("group", groups.length)];
  if (!group) throw new Error(`This batch has no group ${app.route.params.group}.`);
  const images = new Map();
  const load = async ({ episode }) => {
    const row = (await app.source.episode(episode)).trajectories.find((row) => row.kind !== "frozen");
    if (row) imagesByPart(row).forEach((image, part) => images.set(part, image));
    return row?.messages ?? [];
  };
  const loaded = group.episodes.slice(0, COLUMNS_AT_ONCE).map(load);
  const opening = sharedOpening(await Promise.all(loaded));
  const largest = largestAdvantage(group.episodes);
  const column = (listing, index) => {
    const body = h("div.messages");
    (loaded[index] ?? load(listing)).then((messages) =>
      fill(body, messageList(messages, { images, from: sharedLength(opening, messages) })),
    );
    const error = listing.status !== "ok" && h("pre.error", longText(listing.outcome));
    return h("article.column", columnHead(listing, largest), error, body);
  };
  const columns = h("div.columns", paged(group.episodes, COLUMNS_AT_ONCE, column));
  const shared = opening.length > 0 && h("div.messages.shared", messageList(opening, { images, chars: 400 }));
  const isFlat = group.spread === 0 && !group.episodes.some((listing) => listing.has_signal);
  const heading = h(
    "div.overview.compact",
    h("h1", `Group ${group.group}`),
    figure("sample", group.sample),
    figure("mean reward", decimal(group.mean)),
    figure("scored", [group.scored, h("small", ` of ${group.episodes.length}`)]),
    isFlat && h("p.note", "All rewards are equal, so this group gives no signal."),
  );
  const body = h("div.scroll", { tabindex: 0 }, shared, columns);
  return {
    title: `Group ${group.group}`,
    self: link({ group: group.group }),
    parent: link({ list: "groups" }),
    content: [heading, body],
    mounted: () => body.focus(),
  };
}

function columnHead({ episode, status, stop, reward, advantage, turns, trained, forks }, largest) {
  return h(
    "header",
    h("div", h("a", { href: link({ episode }) }, `Episode ${episode}`), badge(status)),
    isNotable(stop, status) && h("small", `stop: ${stop}`),
    h("div", h("b", `reward ${decimal(reward)}`), advantageBar(advantage, largest)),
    h(
      "small",
      `${counted(turns, "turn")} · ${counted(trained, "trained token")} · ${counted(forks, "fork")}`,
    ),
  );
}

/** The messages before the first reply that all of them have. */
function sharedOpening(conversations) {
  const [first = [], ...others] = conversations.filter((messages) => messages.length);
  const reply = first.findIndex((message) => message.role === "assistant");
  const lengths = others.map((messages) => sharedLength(first, messages));
  return first.slice(0, Math.min(Math.max(reply, 0), ...lengths));
}

function sharedLength(opening, messages) {
  const index = opening.findIndex(
    (message, index) => JSON.stringify(message) !== JSON.stringify(messages[index]),
  );
  return index < 0 ? opening.length : index;
}
