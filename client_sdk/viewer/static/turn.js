// What is known of one turn, and of its row.

import { h } from "./dom.js";
import { counted, decimal, fixed, signed, whole } from "./text.js";
import { facts, panel } from "./widgets.js";

/** One of several rows has its number, by which `show` and the address name it. */
export function rowLabel({ name, index, trained, length, isLeftOut, use }, rows) {
  const title = rows.length > 1 ? `${name}, row ${index}` : name;
  const tokens = counted(length, "token");
  if (isLeftOut) return `${title}: ${tokens}, left out of exports`;
  return `${title}: ${whole(trained)} of ${tokens} ${use}`;
}

/** For the heading of the message that is the turn's reply. */
export function replyTag(row, turn) {
  const isTrained = row.isTrained(turn.end - 1) && !row.isLeftOut;
  const untrained = row.isFrozen ? "frozen" : "not trained here";
  const reward = Number.isFinite(turn.reward) ? ` · reward ${decimal(turn.reward)}` : "";
  const text = `turn ${turn.number} · ${isTrained ? row.use : untrained}${reward}`;
  return h(isTrained ? "span.tag.trained" : "span.tag", text);
}

/** Only for a row whose figures can differ from its episode's, or that has more than text. */
export function rowPanel(row) {
  const { agent, reward_score: reward, advantage } = row.trajectory;
  const hasOwn = agent || row.turns.some((turn) => Number.isFinite(turn.advantage));
  const earned = { reward: ifKnown(reward, decimal), advantage: ifKnown(advantage, signed) };
  return panel(
    "Row",
    facts({
      agent,
      trained: row.isFrozen ? "no, this agent is frozen" : null,
      ...(hasOwn && earned),
      ...beyondText(row),
    }),
  );
}

function beyondText(row) {
  const { routed_experts: experts, columns = {} } = row.trajectory;
  const meanOf = (column, value) => {
    const total = row.trainedPositions.reduce((sum, at) => sum + value(row.item(column, at)), 0);
    return decimal(row.trained ? total / row.trained : null);
  };
  const imageTokens = row.images.reduce((sum, { start, end }) => sum + end - start, 0);
  return {
    images: imageTokens ? `${whole(row.images.length)}, in ${counted(imageTokens, "token")}` : null,
    experts: experts && `${experts.per_token} a token in ${counted(experts.layers, "layer")}`,
    "sampling mask": columns.sampling_mask && `mean size ${meanOf("sampling_mask", (ids) => ids.length)}`,
    teacher: columns.teacher_logprobs && `mean logprob ${meanOf("teacher_logprobs", Number)}`,
  };
}

function ifKnown(value, format) {
  return Number.isFinite(value) ? format(value) : null;
}

export function turnPanel(turn) {
  const { row, start, end } = turn;
  const positions = Array.from(
    { length: Math.max(0, Math.min(end, row.length) - start) },
    (_, offset) => start + offset,
  );
  const logprobs = positions
    .filter((position) => row.isTrained(position))
    .map((position) => row.logprob(position));
  const mean = logprobs.reduce((sum, logprob) => sum + logprob, 0) / logprobs.length;
  const lowest = logprobs.reduce((lowest, logprob) => Math.min(lowest, logprob), 0);
  return panel(
    `Turn ${turn.number} of ${row.name}`,
    facts({
      id: turn.id,
      finish: turn.finish_reason,
      tokens: `${whole(end - start)} sampled, ${whole(row.isLeftOut ? 0 : logprobs.length)} ${row.use} here`,
      cached: ifKnown(turn.cached_tokens, (count) => `${whole(count)} of ${whole(start)} prompt tokens`),
      seconds: ifKnown(turn.seconds, (seconds) => fixed(seconds, 3)),
      reward: ifKnown(turn.reward, decimal),
      advantage: ifKnown(turn.advantage, signed),
      logprob: logprobs.length ? `mean ${decimal(mean)}, lowest ${decimal(lowest)}` : null,
      weights: turn.weight_versions
        .map((span) => `${span.version} (${whole(span.end - span.start)})`)
        .join(", "),
      sampling: Object.entries(turn.sampling)
        .map(([name, value]) => `${name} ${JSON.stringify(value)}`)
        .join(", "),
      notes: turn.notes.join(", "),
    }),
  );
}
