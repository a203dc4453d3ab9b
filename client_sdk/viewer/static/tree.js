// The tree of turns. A row's own turns stay in one lane, and what forks from them is indented.

import { h } from "./dom.js";
import { callsOf } from "./messages.js";
import { asText, counted, decimal } from "./text.js";
import { VirtualList, clamp } from "./virtual.js";

const DEEPEST_LANE = 5;
const PREVIEW_TOKENS = 40;
const PREVIEW_CHARS = 120;

export class TurnTree {
  constructor(turns, onPick) {
    this.nodes = inTreeOrder(turns);
    this.onPick = onPick;
    this.list = new VirtualList(46, (index) => this.line(index), {
      role: "tree",
      "aria-label": "Turns",
      tabindex: -1,
    });
    this.element = this.list.element;
  }

  get keys() {
    const step = (by) => () =>
      this.nodes.length && this.pick(clamp(this.selected + by, 0, this.nodes.length - 1));
    return [
      [["j"], "Next turn", step(1)],
      [["k"], "Previous turn", step(-1)],
    ];
  }

  pick(index) {
    this.onPick(this.nodes[index].turn);
  }

  show(row, turn) {
    this.inRow = new Set(row.turns.map(({ id }) => id));
    this.selected = this.nodes.findIndex((node) => node.turn.id === turn?.id);
    this.list.reset(this.nodes.length);
    this.list.reveal(this.selected);
  }

  line(index) {
    const { turn, lane, isFirst, isLeaf } = this.nodes[index];
    const attributes = {
      role: "treeitem",
      "aria-level": lane + 1,
      "aria-selected": index === this.selected,
      "data-in-row": this.inRow.has(turn.id),
      "data-first": isFirst,
      "data-leaf": isLeaf,
      "--lane": Math.min(lane, DEEPEST_LANE),
      onclick: () => this.pick(index),
    };
    const versions = [...new Set(turn.weight_versions.map((span) => span.version))].join(" → ");
    // A leaf's tag names its agent.
    const details = [!isLeaf && turn.row.trajectory.agent, counted(turn.end - turn.start, "token"), versions];
    const reward = Number.isFinite(turn.reward) && `reward ${decimal(turn.reward)}`;
    const tags = [
      turn.fork && h("span.tag.fork", "fork"),
      turn.finish_reason === "length" && h("span.tag.cut", "cut"),
      turn.notes.includes("malformed_call") && h("span.tag.cut", "malformed call"),
      reward && h("span.tag.earned", reward),
      isLeaf && h("span.tag", turn.row.name),
    ];
    return h(
      "div.node",
      attributes,
      h("i"),
      h("div", h("b", turn.number), h("span.preview", replyPreview(turn))),
      h(
        "div",
        { title: [...details, ...tags.map((tag) => tag?.textContent)].filter(Boolean).join(" · ") },
        h("small", details.filter(Boolean).join(" · ")),
        tags,
      ),
    );
  }
}

function inTreeOrder(turns) {
  const children = Map.groupBy(turns.values(), (turn) => turn.parent_id);
  const pending = (children.get(null) ?? []).map((turn) => ({ turn, lane: 0, isFirst: true })).reverse();
  const nodes = [];
  while (pending.length) {
    const node = pending.pop();
    const [next, ...forks] = children.get(node.turn.id) ?? [];
    nodes.push({ ...node, isLeaf: !next });
    if (next) pending.push({ turn: next, lane: node.lane, isFirst: false });
    for (const turn of forks.reverse()) pending.push({ turn, lane: node.lane + 1, isFirst: true });
  }
  return nodes;
}

function replyPreview(turn) {
  const { row, start, end } = turn;
  const reply = row.trajectory.messages[row.replies.get(turn)] ?? {};
  const calls = callsOf(reply).map(
    ({ function: called }) => `${asText(called?.name)} ${asText(called?.arguments)}`,
  );
  const said = calls.join(", ") || reply.content;
  const text = said || row.spelling.text(start, Math.min(end, start + PREVIEW_TOKENS));
  return asText(text).slice(0, PREVIEW_CHARS);
}
