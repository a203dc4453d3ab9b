// The episodes of one group side by side, best first.

import { fill, h, longText, paged } from "./dom.js";
import { incidentList } from "./ending.js";
import { promptColumn } from "./episodes.js";
import { imagesByPart } from "./images.js";
import { messageList } from "./messages.js";
import { link } from "./route.js";
import { counted, decimal, fixed } from "./text.js";
import { clamp } from "./virtual.js";
import { advantageBar, badge, figure, isNotable, largestAdvantage } from "./widgets.js";

const COLUMNS_AT_ONCE = 16;
const OPENING_CHARS = 400;

/** Coming back to a group finds it as it was left: scrolled, and unfolded. */
export function groupView(app) {
  const { lastGroup } = app.trail;
  return lastGroup?.isCurrent() ? lastGroup : newGroupView(app);
}

async function newGroupView(app) {
  const { source, route, trail } = app;
  const address = () => link(trail.upTo(trail.steps.length));
  const ownAddress = address();
  const group = source.groups[route.index("group", source.groups.length)];
  if (!group) throw new Error(`This batch has no group ${route.params.group}.`);
  const images = new Map();
  const load = async ({ episode }) => {
    const { trajectories, error } = await source.episode(episode);
    const row = trajectories.find((row) => row.kind !== "frozen");
    if (row) imagesByPart(row).forEach((image, part) => images.set(part, image));
    return { messages: row?.messages ?? [], error };
  };
  const loaded = await Promise.all(group.episodes.slice(0, COLUMNS_AT_ONCE).map(load));
  const asked = group.episodes.find((listing) => listing.opening)?.opening ?? 0;
  const opening = sharedOpening(loaded).slice(0, asked);
  const largest = largestAdvantage(group.episodes);
  const column = (listing, index) => {
    const article = h("article.column", columnHead(listing, largest, trail.into("episode", listing.episode)));
    const draw = ({ messages, error }) =>
      fill(
        article,
        article.firstChild,
        error && h("pre.error", longText(error, OPENING_CHARS)),
        h("div.messages", messageList(messages, { images, from: sharedLength(opening, messages) })),
      );
    if (loaded[index]) draw(loaded[index]);
    else load(listing).then(draw);
    return article;
  };
  const at = () => group.episodes.findIndex(({ episode }) => String(episode) === app.route.params.at);
  const columns = h("div.columns", paged(group.episodes, Math.max(COLUMNS_AT_ONCE, at() + 1), column));
  // The task needs a line of its own where the shared messages stop short of it, or bury it.
  const needsTask = !asked || opening.length < asked || source.shared_prompt;
  const task = needsTask && group.prompt && taskLine(promptColumn(source).show(group.prompt));
  const shared = opening.length > 0 && sharedPart(opening, images);
  // An element that leaves the page forgets how far it was scrolled.
  let scrolled = {};
  const onscroll = () => body.isConnected && (scrolled = { top: body.scrollTop, left: body.scrollLeft });
  const body = h("div.scroll", { tabindex: 0, onscroll }, task, shared, columns);
  const links = () => [...columns.querySelectorAll(".column > header a")];
  const select = (index) => {
    const chosen = links()[clamp(index, 0, links().length - 1)];
    chosen.focus({ preventScroll: true });
    chosen.closest("header").scrollIntoView({ block: "nearest", inline: "nearest" });
    app.route.update({ at: group.episodes[links().indexOf(chosen)].episode });
  };
  const move = (by) => () => select(links().indexOf(document.activeElement) + by);
  return {
    title: `Group ${group.group}`,
    content: [groupHeading(group), body],
    isCurrent: () => address() === ownAddress && at() < links().length,
    mounted() {
      trail.lastGroup = this;
      body.scrollTo(scrolled);
      if (at() < 0) body.focus();
      else select(at());
    },
    keys: [
      [["j"], "Next episode", move(1)],
      [["k"], "Previous episode", move(-1)],
      [["Enter"], "Open", () => links()[0].click()],
    ],
  };
}

function groupHeading(group) {
  const isFlat = group.spread === 0 && !group.episodes.some((listing) => listing.has_signal);
  return h(
    "div.overview.compact",
    h("h1", `Group ${group.group}`),
    figure("sample", group.sample),
    figure("mean reward", decimal(group.mean)),
    figure("scored", [group.scored, h("small", ` of ${group.episodes.length}`)]),
    isFlat && h("p.note", "All rewards are equal, so this group gives no signal."),
  );
}

/** Examples and preambles are folded away, so that the task is what one sees. */
function sharedPart(opening, images) {
  const options = { images, chars: OPENING_CHARS };
  const task = opening.findLastIndex((message) => message.role === "user");
  const from = task > 1 ? task : 0;
  const summary = h("summary", `${counted(from, "message")} before this`);
  return h(
    "div.messages.shared",
    from > 0 && h("details", summary, messageList(opening.slice(0, from), options)),
    messageList(opening, { ...options, from }),
  );
}

function taskLine(text) {
  return h("p.shared.group-task", h("small", "task"), text);
}

function columnHead(listing, largest, href) {
  const { episode, status, stop, reward, advantage, turns, trained, forks, agents, attempts } = listing;
  const { model_seconds: model, other_seconds: other } = listing;
  const incidents = incidentList(listing.incidents);
  const remarks = [
    isNotable(stop, status) && `stop: ${stop}`,
    listing.main_guessed && "main row guessed",
    incidents && `incidents: ${incidents}`,
    attempts > 1 && `attempt ${attempts}`,
  ];
  return h(
    "header",
    h("div", h("a", { href }, `Episode ${episode}`), badge(status)),
    h("div", h("b", `reward ${decimal(reward)}`), advantageBar(advantage, largest)),
    h(
      "small",
      `${counted(turns, "turn")} · ${counted(trained, "trained token")} · ${counted(forks, "fork")}`,
    ),
    model !== null && h("small", `model ${fixed(model, 1)} s · other ${fixed(other, 1)} s`),
    agents.length > 0 && h("small", `agents: ${agents.join(", ")}`),
    h(
      "p.remarks",
      remarks.filter(Boolean).map((remark) => h("span.tag.cut", remark)),
    ),
  );
}

/** The messages that all of them begin with. */
function sharedOpening(episodes) {
  const [first = [], ...others] = episodes.map(({ messages }) => messages).filter(({ length }) => length);
  return others.reduce((shared, messages) => shared.slice(0, sharedLength(shared, messages)), first);
}

function sharedLength(opening, messages) {
  const index = opening.findIndex(
    (message, index) => JSON.stringify(message) !== JSON.stringify(messages[index]),
  );
  return index < 0 ? opening.length : index;
}
