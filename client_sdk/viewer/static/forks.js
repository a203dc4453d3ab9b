// The card that says why a turn began a new row.

import { causeOf } from "./causes.js";
import { diffBlock, messagesBlock, quoteBlock } from "./diff.js";
import { h } from "./dom.js";
import { rewriteOf } from "./rewrite.js";

const OF_WHOLE_MESSAGES = ["dropped", "inserted", "replaced", "diverged"];
// A gateway that records no `change` cuts each excerpt after so many characters, wherever that falls.
const CUT_EXCERPT_CHARS = 600;

export function forkTitle(turn) {
  return causeOf(turn)[0];
}

/** `goTo(row, position)` moves the cursor. */
export function forkCard(turn, turns, goTo) {
  const { fork } = turn;
  const jump = (label, row, position) => h("button.link", { onclick: () => goTo(row, position) }, label);
  const name = (turn) => jump(`turn ${turn.number} of ${turn.row.name}`, turn.row, turn.start);
  const card = (...parts) =>
    h("article.fork-card", h("h3", forkTitle(turn)), h("p", causeOf(turn)[1]), parts);
  if (fork.change === "new")
    return card(quoteBlock(fork.after), h("dl", h("dt", "begins"), h("dd", name(turn))));

  const other = otherTurn(fork, turns);
  const isInTokens = other && !["repeat", "agent"].includes(fork.cause);
  const parting = isInTokens ? firstDifference(other.row, turn.row) : null;
  const places = [
    fork.message_index !== null && h("span", `message ${fork.message_index}`),
    parting !== null && parting < turn.row.length && jump(`token ${parting}`, turn.row, parting),
  ];
  return card(
    fork.cause === "template" && other ? rewriteBlock(other, turn, parting) : excerptsBlock(fork),
    h(
      "dl",
      [h("dt", "− was"), h("dd", other ? name(other) : "a turn in a row that was not kept")],
      [h("dt", "+ now"), h("dd", name(turn))],
      places.some(Boolean) && [h("dt", "at"), h("dd.places", places)],
    ),
  );
}

/** In a row that holds what the card quotes. Other rows may share the turn, and go on otherwise. */
function otherTurn(fork, turns) {
  const compared = turns.get(fork.compared_id ?? fork.other_id);
  return compared?.row.turns.find(({ id }) => id === fork.other_id) ?? compared;
}

function excerptsBlock({ change, before, after }) {
  if (!before && !after) return null;
  if (change === "moved") return quoteBlock(after);
  if (OF_WHOLE_MESSAGES.includes(change)) return messagesBlock(before, after);
  if (before === after)
    return [quoteBlock(after), h("p", "The text is the same, but it was sent in other parts.")];
  const isCut = (text) => !change && text.endsWith("…") && Array.from(text).length > CUT_EXCERPT_CHARS;
  const texts = [before, after].map((text) => (isCut(text) ? text.slice(0, -1) : text));
  return diffBlock(...texts, [before, after].map(isCut));
}

function rewriteBlock(other, turn, parting) {
  const { texts, hasOtherTokens } = rewriteOf(other, turn, parting);
  return [
    texts ? diffBlock(...texts) : h("p", "No text changed."),
    hasOtherTokens && h("p", `At token ${parting}, the two rows have different tokens for the same text.`),
  ];
}

function firstDifference(a, b) {
  const position = a.ids.findIndex((id, position) => id !== b.ids[position]);
  // Two images of one size have the same ids.
  const image = a.images.find(({ digest }, index) => digest !== b.images[index]?.digest);
  return Math.min(position < 0 ? a.length : position, image?.start ?? Infinity);
}
