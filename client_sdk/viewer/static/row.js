// One row, with the prompt and the response as one sequence. A position counts from the prompt's start.

import { callsOf } from "./messages.js";
import { Spelling } from "./spelling.js";
import { asText } from "./text.js";

export class Row {
  constructor(trajectory, index, name, vocabulary, isUnscored) {
    Object.assign(this, { trajectory, index, name, pieces: vocabulary.pieces });
    this.isFrozen = trajectory.kind === "frozen";
    this.isLeftOut = Boolean(trajectory.stray_placeholder);
    /** What mask 1 comes to. */
    this.use = isUnscored ? "trainable" : "trained";
    this.special = new Set(vocabulary.special_ids);
    this.offset = trajectory.prompt_ids.length;
    this.ids = trajectory.prompt_ids.concat(trajectory.response_ids);
    this.length = this.ids.length;
    this.images = trajectory.images ?? [];
    this.turns = trajectory.turns.map((turn, depth) => ({
      ...this.shifted(turn),
      number: depth + 1,
      row: this,
      weight_versions: turn.weight_versions.map((span) => this.shifted(span)),
    }));
    this.trained = trajectory.response_mask.reduce((sum, mask) => sum + mask, 0);
  }

  shifted(span) {
    return { ...span, start: span.start + this.offset, end: span.end + this.offset };
  }

  isTrained(position) {
    return this.trajectory.response_mask[position - this.offset] === 1;
  }

  logprob(position) {
    return this.isTrained(position) ? this.trajectory.response_logprobs[position - this.offset] : null;
  }

  /** Of a trained token, in one of the columns that only some rows have. */
  item(column, position) {
    return this.isTrained(position) ? this.trajectory.columns?.[column]?.[position - this.offset] : undefined;
  }

  imageAt(position) {
    return this.images.find(({ start, end }) => start <= position && position < end);
  }

  /** The token at `position`, or the whole image that it is part of. */
  spanAt(position) {
    return this.imageAt(position) ?? { start: position, end: position + 1 };
  }

  piece(position) {
    return this.pieces[this.ids[position]];
  }

  /** The turn that `position` is in, or is the context of. */
  turnAt(position) {
    return this.turns.find((turn) => position < turn.end) ?? this.turns.at(-1);
  }

  versionAt(position) {
    return this.turnAt(position)?.weight_versions.find(
      ({ start, end }) => start <= position && position < end,
    )?.version;
  }

  get trainedPositions() {
    return (this.positions ??= Array.from(this.ids.keys()).filter((position) => this.isTrained(position)));
  }

  /** Its text, with the characters whole that are split over tokens. */
  get spelling() {
    return (this.spelled ??= new Spelling(this));
  }

  /** By turn, the index of its reply among the messages, where that can be told. */
  get replies() {
    return (this.paired ??= pairReplies(this));
  }
}

function pairReplies(row) {
  if (row.turns.every((turn) => Number.isInteger(turn.message_index)))
    return new Map(row.turns.map((turn) => [turn, turn.message_index]));
  // An earlier release did not record it.
  const { messages } = row.trajectory;
  const candidates = Array.from(messages.keys()).filter((index) => messages[index].role === "assistant");
  const replies = new Map();
  for (const turn of row.turns.toReversed()) {
    // The agent can write assistant messages too. While any are left, only the text tells them apart.
    const isCertain = candidates.length === turn.number || turn === row.turns.at(-1);
    const sampled = isCertain ? "" : row.spelling.text(turn.start, turn.end);
    const place = isCertain
      ? candidates.length - 1
      : candidates.findLastIndex((index) => isIn(messages[index], sampled));
    if (place >= 0) replies.set(turn, candidates.splice(place)[0]);
  }
  return replies;
}

function isIn(message, sampled) {
  const parts = [message.content ?? "", ...callsOf(message).map((call) => call.function?.name)];
  return parts.some(Boolean) && parts.every((part) => sampled.includes(asText(part).trim()));
}

export function rowsOf(trajectories, vocabulary, isUnscored = false) {
  const counts = new Map();
  return trajectories.map((trajectory, index) => {
    const { kind, agent } = trajectory;
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
    const name = kind === "main" ? kind : `${kind} ${counts.get(kind)}`;
    return new Row(trajectory, index, agent ? `${name} (${agent})` : name, vocabulary, isUnscored);
  });
}

/** Each turn once, by id, as the first row that holds it has it. That is the row that trains it. */
export function turnsOf(rows) {
  const turns = new Map();
  for (const turn of rows.flatMap((row) => row.turns)) if (!turns.has(turn.id)) turns.set(turn.id, turn);
  return turns;
}
