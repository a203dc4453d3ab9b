// What a chat template rewrote. The `fork` record has no excerpts of that, so two rows' tokens are compared.
// `terminal/rewrite.py` has the same rules.

import { callsOf } from "./messages.js";

const TOKENS_BEFORE = 16;
const CHARS_BEFORE_END_TOKEN = 40;

/**
 * `parting` is the first token in which the rows of `other` and `turn` differ. `texts` run from just before
 * it to the end of the first turn that reads differently, and are `null` if none does.
 * `hasOtherTokens` means that the tokens part where the text is still the same.
 */
export function rewriteOf(other, turn, parting) {
  const from = Math.max(0, parting - TOKENS_BEFORE);
  const textOf = (row, end) => row.spelling.text(from, end);
  const now = textOf(turn.row, turn.start);
  const recorded = other.row.turns.slice(0, other.number);
  const kept = countWhile(recorded.length, (index) => {
    return recorded[index].end <= parting || now.startsWith(textOf(other.row, recorded[index].end));
  });
  if (kept === recorded.length) return { texts: null, hasOtherTokens: parting < other.end };
  const old = textOf(other.row, recorded[kept].end);
  const same = countWhile(old.length, (index) => now.startsWith(old.slice(0, index + 1)));
  const texts = [old, now.slice(0, endOfReply(recorded[kept], old, now, same, turn.row))];
  return {
    texts: texts.map((text) => (from ? `…${text}` : text)),
    hasOtherTokens: [other.row, turn.row].every((row) => textOf(row, parting + 1).length <= same),
  };
}

/** Where the reply that ends `old` ends in `now`. What follows is new messages, which nothing rewrote. */
function endOfReply(turn, old, now, same, nowRow) {
  const { row, end } = turn;
  const endToken = row.special.has(row.ids[end - 1]) ? (row.piece(end - 1) ?? "") : "";
  const reply = row.trajectory.messages[row.replies.get(turn)];
  const isOnlyReasoning = reply && !reply.content && !callsOf(reply).length;
  const said = isOnlyReasoning ? "" : old.slice(0, old.length - endToken.length).trimEnd();
  // A later reply may say the same, so the search stops after as many messages as `old` has.
  const within = endToken ? now.split(endToken, old.split(endToken).length - 1).join(endToken) : now;
  const earliest = said ? Math.min(same, said.length) : same;
  const find = (length) => within.indexOf(said.slice(said.length - length), earliest - length);
  const length = countWhile(said.length, (index) => find(index + 1) >= 0);
  const place = length ? find(length) + length : earliest;
  if (!endToken) return place;
  // The template may close the reply with another token than the model did.
  const next = now.slice(0, place + CHARS_BEFORE_END_TOKEN + endToken.length);
  const ends = Array.from(nowRow.special, (id) => nowRow.pieces[id]).flatMap((piece) => {
    const start = piece ? next.indexOf(piece, place - piece.length + 1) : -1;
    return start < 0 ? [] : start + piece.length;
  });
  return ends.length ? Math.min(...ends) : place;
}

/** For how many indices below `count` it holds, if it holds only for the first ones. */
function countWhile(count, holds) {
  let [low, high] = [0, count];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (holds(middle)) low = middle + 1;
    else high = middle;
  }
  return low;
}
