// Where an episode's time went, from the times of its turns. `terminal/timing.py` has the same rules.

import { callsOf } from "./messages.js";
import { asText } from "./text.js";

// Totals are rounded to milliseconds, so a smaller difference means nothing.
const SLACK_SECONDS = 0.005;

/** A bar is `{ turn, tools, start, end, wait }`: `wait` lasts from its end to the turn that followed it. */
export class Timing {
  /** The time in which no turn was under way, by the tools that had been called. */
  between = new Map();
  /** Whether the times cannot all be of one clock. */
  skewed = false;
  /** The model time of turns whose rows were not kept. */
  undrawn = 0;

  /** A live session has no totals. Times count from the start of the first turn. */
  constructor(turns, { model_seconds: model, other_seconds: other, status = "ok", incidents = {} }) {
    // A request that never got its reply is no turn, so its time is not the model's.
    this.mayLackReplies = status !== "ok" || Object.keys(incidents).length > 0;
    this.bars = barsOf(turns);
    this.untimed = turns.size - this.bars.length;
    this.span = this.bars.reduce((span, bar) => Math.max(span, bar.end), 0);
    this.followTurns();
    this.gaps = [...this.between.values()].reduce((sum, seconds) => sum + seconds, 0);
    Object.assign(this, { model: this.span - this.gaps, other: this.gaps });
    this.hasTotals = [model, other].every(Number.isFinite);
    if (!this.hasTotals) return;
    if (model - this.model > SLACK_SECONDS) this.undrawn = model - this.model;
    Object.assign(this, { model, other });
    this.skewed ||= this.span > model + other + SLACK_SECONDS;
  }

  /** Whether the gaps between the bars are what they seem. */
  get isWhole() {
    return !(this.skewed || this.undrawn || this.untimed);
  }

  /** A turn follows its parent, unless an earlier one did. Then it follows the last turn to end. */
  followTurns() {
    const byId = new Map(this.bars.map((bar) => [bar.turn.id, bar]));
    const followed = new Set();
    let last = null;
    for (const bar of this.bars) {
      const parent = byId.get(bar.turn.parent_id);
      if (parent && bar.start < parent.end - SLACK_SECONDS) this.skewed = true;
      let before = followed.has(parent) ? null : parent;
      followed.add(parent);
      if (last && bar.start > last.end) {
        before ??= last;
        this.between.set(before.tools, (this.between.get(before.tools) ?? 0) + bar.start - last.end);
      }
      if (before) before.wait = Math.max(before.wait, bar.start - before.end);
      if (!last || bar.end >= last.end) last = bar;
    }
  }

  /** A row's turns stay in one lane. Rows share a lane if they are one agent's and do not overlap. */
  get lanes() {
    const agentOf = (row) => row.trajectory.agent;
    const lanes = [];
    for (const [row, bars] of Map.groupBy(this.bars, (bar) => bar.turn.row)) {
      const isFree = (lane) => lane.bars.at(-1).end <= bars[0].start && agentOf(lane.first) === agentOf(row);
      const lane = lanes.find(isFree) ?? lanes[lanes.push({ first: row, rows: 0, bars: [] }) - 1];
      lane.rows++;
      lane.bars.push(...bars);
      if (row.index < lane.first.index) lane.first = row;
    }
    return lanes.sort((a, b) => a.first.index - b.first.index);
  }
}

/** In the order in which they began. */
function barsOf(turns) {
  const timed = [...turns.values()].filter((turn) => [turn.began_at, turn.seconds].every(Number.isFinite));
  timed.sort((a, b) => a.began_at - b.began_at);
  return timed.map((turn) => {
    const start = turn.began_at - timed[0].began_at;
    const calls = callsOf(turn.row.trajectory.messages[turn.message_index] ?? {});
    const names = new Set(calls.flatMap((call) => call.function?.name ?? []).map((name) => asText(name)));
    return { turn, tools: [...names].sort().join(" + "), start, end: start + turn.seconds, wait: 0 };
  });
}
