// Why a turn began a new row.

import { h } from "./dom.js";
import { diffBlock } from "./diff.js";

const TOKENS_BEFORE = 16;
const TOKENS_AFTER = 48;
const CAUSES = {
  repeat: ["The same request came again", "A retry or a vote. It was sampled anew."],
  agent: ["Another agent spoke", "The request's model named another agent, and no row mixes two."],
  tools: ["The tools changed", "Tools are part of the prompt, so the old tokens could not be kept."],
  template_kwargs: [
    "The template's options changed",
    "They are part of the prompt, so the old tokens could not be kept.",
  ],
  system_prompt: [
    "Another system prompt",
    "A sub-agent, or a prompt with a part that changes, such as the time.",
  ],
  reply: [
    "The agent edited a reply",
    "What it sent back is not what was sampled. The model saw the edit as context.",
  ],
  message: ["A message changed", "The agent rewrote, dropped or summarized part of its history."],
  template: [
    "The template rewrote the history",
    "Its render of the conversation does not extend the recorded tokens.",
  ],
};
const ADDED_TEXT = [
  "The agent added other text to a reply",
  "Both rows keep the sampled reply. What the agent appended to it differs, and is context.",
];

function causeOf({ fork: { cause, message_index: index }, parent_id: parent, row }) {
  // An edited reply is never the parent's, since a turn continues only a reply that it has kept.
  const isOfParent = row.turns.some((turn) => turn.id === parent && turn.message_index === index);
  if (cause === "reply" && index !== null && isOfParent) return ADDED_TEXT;
  return Object.hasOwn(CAUSES, cause) ? CAUSES[cause] : [cause, ""];
}

export function forkTitle(turn) {
  return causeOf(turn)[0];
}

/** `goTo(row, position)` moves the cursor. */
export function forkCard(turn, turns, goTo) {
  const { fork } = turn;
  const other = turns.get(fork.other_id);
  const jump = (label, row, position) => h("button.link", { onclick: () => goTo(row, position) }, label);
  const name = (turn) => jump(`turn ${turn.number} of ${turn.row.name}`, turn.row, turn.start);
  const isInTokens = other && !["repeat", "agent"].includes(fork.cause);
  const parting = isInTokens ? firstDifference(other.row, turn.row) : null;
  const around = (row) => row.text(parting - TOKENS_BEFORE, parting + TOKENS_AFTER);
  const texts =
    fork.before || fork.after
      ? [fork.before, fork.after]
      : parting !== null && [other.row, turn.row].map(around);
  const places = [
    fork.message_index !== null && h("span", `message ${fork.message_index}`),
    parting !== null && jump(`token ${parting}`, turn.row, parting),
  ];
  return h(
    "article.fork-card",
    h("h3", forkTitle(turn)),
    h("p", causeOf(turn)[1]),
    texts && diffBlock(...texts),
    h(
      "dl",
      [h("dt", "− was"), h("dd", other ? name(other) : "a turn in a row that was not kept")],
      [h("dt", "+ now"), h("dd", name(turn))],
      places.some(Boolean) && [h("dt", "at"), h("dd.places", places)],
    ),
  );
}

function firstDifference(a, b) {
  const position = a.ids.findIndex((id, position) => id !== b.ids[position]);
  // Two images of one size have the same ids.
  const image = a.images.find(({ digest }, index) => digest !== b.images[index]?.digest);
  return Math.min(position < 0 ? a.length : position, image?.start ?? Infinity);
}
