// An episode's time: its totals, and a lane of bars for each row that overlaps another.

import { h } from "./dom.js";
import { counted, fixed } from "./text.js";
import { Timing } from "./timing.js";
import { clamp } from "./virtual.js";

const NAMED_TOOLS = 5;
// A narrower wait has no room for the names of its tools.
const LABELLED_SHARE = 0.03;
const UNANSWERED = "including any request that never got its reply";
const ROOM_FOR_LANES = "(width >= 700px) and (height >= 640px)";

/** What the reader last chose, which holds for the next episode too. */
let wantsLanes = null;

export class Timeline {
  /** By turn id. */
  buttons = new Map();

  /** `totals` is the episode, or a live session's `{ incidents }`. */
  constructor(turns, totals, onPick) {
    const timing = new Timing(turns, totals);
    Object.assign(this, { timing, onPick });
    if (!timing.bars.length) {
      this.element = h("div.timeline.untimed", h("h2", "Time"), h("small", caveatsOf(timing)));
      return;
    }
    const lanes = timing.lanes.map((lane) => this.lane(lane));
    this.lanes = h("div.lanes", { "--turns": timing.bars.length }, lanes);
    const onclick = () => (wantsLanes = !this.element.open);
    const remark = timing.mayLackReplies && h("span.unanswered", UNANSWERED);
    this.element = h(
      "details.timeline",
      { open: (wantsLanes ?? (timing.bars.length > 1 && matchMedia(ROOM_FOR_LANES).matches)) ? "" : null },
      h("summary", { onclick }, h("h2", "Time"), meterOf(timing), totalsOf(timing), remark),
      this.lanes,
      axisOf(timing),
      h("p.shares", sharesOf(timing).map(shareLabel)),
      caveatsOf(timing).map((caveat) => h("p.caveat", caveat)),
    );
  }

  get keys() {
    const { bars } = this.timing;
    if (!bars.length) return [];
    const step = (by) => () => {
      const place = bars.findIndex((bar) => bar.turn.id === this.current);
      this.onPick(bars[clamp(place + by, 0, bars.length - 1)].turn);
    };
    return [
      [["."], "Next turn in time", step(1)],
      [[","], "Previous turn in time", step(-1)],
      [["w"], "Show or hide the timeline", () => this.element.querySelector("summary").click()],
    ];
  }

  show(turn) {
    this.buttons.get(this.current)?.removeAttribute("aria-current");
    this.current = turn?.id;
    const button = this.buttons.get(this.current);
    button?.setAttribute("aria-current", true);
    if (!button || !this.element.open) return;
    const { offsetTop: top, offsetHeight: height } = button.closest(".lane");
    this.lanes.scrollTop = clamp(this.lanes.scrollTop, top + height - this.lanes.clientHeight, top);
  }

  lane({ first, rows, bars }) {
    const name = first.name + (rows > 1 ? ` + ${counted(rows - 1, "row")}` : "");
    // A bar can be thinner than a pixel, so a click beside it counts too.
    const onclick = ({ target, currentTarget: track, clientX }) => {
      if (target !== track) return;
      const { left, width } = track.getBoundingClientRect();
      const time = ((clientX - left) / width) * this.timing.span;
      const distance = (bar) => Math.max(bar.start - time, time - bar.end);
      this.onPick(bars.reduce((best, bar) => (distance(bar) < distance(best) ? bar : best)).turn);
    };
    const waits = bars.filter((bar) => bar.wait > 0).map((bar) => this.wait(bar));
    const turns = bars.map((bar) => this.bar(bar));
    return h(
      first.isFrozen ? "div.lane.frozen" : "div.lane",
      h("small", { title: name }, name),
      h("div.track", { onclick }, waits, turns),
    );
  }

  placed(turn, start, seconds, title) {
    const share = (time) => time / (this.timing.span || 1);
    return { title, "--from": share(start), "--share": share(seconds), onclick: () => this.onPick(turn) };
  }

  bar({ turn, tools, start }) {
    const called = tools && `, called ${tools}`;
    const title = `Turn ${turn.number} of ${turn.row.name}: ${inSeconds(turn.seconds)}${called}`;
    const button = h("button.model", { ...this.placed(turn, start, turn.seconds, title), tabindex: -1 });
    this.buttons.set(turn.id, button);
    return button;
  }

  wait({ turn, tools, end, wait }) {
    const called = tools ? `which called ${tools}` : "which called no tool";
    const title = `${inSeconds(wait)} after turn ${turn.number} of ${turn.row.name}, ${called}`;
    const label = wait > LABELLED_SHARE * this.timing.span && tools;
    return h(tools ? "span.wait.tools" : "span.wait.idle", this.placed(turn, end, wait, title), label);
  }
}

function inSeconds(value) {
  return `${fixed(value, 3)} s`;
}

function totalsOf({ model, other, hasTotals }) {
  const share = model + other > 0 ? ` (${fixed((100 * model) / (model + other), 0)}%)` : "";
  const rest = hasTotals ? "other" : "between turns";
  return h("span.totals", "model ", h("b", inSeconds(model)), share, `, ${rest} `, h("b", inSeconds(other)));
}

/** The parts of the whole time, each as `[kind, seconds, what it is]`. */
function sharesOf({ model, other, between, gaps, hasTotals, isWhole, mayLackReplies }) {
  const waited = ["model", model, "waiting for the model"];
  if (!isWhole) return [waited, ["idle", other, hasTotals ? "other" : "between the turns that are drawn"]];
  const calls = [...between].filter(([tools]) => tools).sort((a, b) => b[1] - a[1]);
  const rest = calls.splice(NAMED_TOOLS).reduce((sum, [, seconds]) => sum + seconds, 0);
  const outside = mayLackReplies ? UNANSWERED : "set-up, grading";
  const others = [
    ...calls.map(([tools, seconds]) => ["tools", seconds, `after calls of ${tools}`]),
    ["tools", rest, "after calls of other tools"],
    ["idle", between.get(""), "after replies with no tool call"],
    ["outside", other - gaps, `before the first turn and after the last (${outside})`],
  ];
  return [waited, ...others.filter(([, seconds]) => seconds > 0)];
}

function shareLabel([kind, seconds, meaning]) {
  return h("span", h(`i.${kind}`), h("b", inSeconds(seconds)), " ", meaning);
}

function meterOf(timing) {
  const total = timing.model + timing.other || 1;
  const parts = sharesOf(timing).map(([kind, seconds]) => h(`i.${kind}`, { "--share": seconds / total }));
  return h("span.meter", { "aria-hidden": true }, parts);
}

function axisOf({ span, mayLackReplies }) {
  const gaps = mayLackReplies
    ? `Gaps are all the time between turns, ${UNANSWERED}`
    : "Between turns, tools run and the agent does its own work";
  return h("div.time-axis", h("div", h("small", "0"), h("small.hint", gaps), h("small", inSeconds(span))));
}

function caveatsOf({ untimed, undrawn, skewed }) {
  return [
    untimed > 0 && `Not drawn: ${counted(untimed, "turn")} with no recorded time.`,
    undrawn > 0 && `Not drawn: ${inSeconds(undrawn)} of model time, in turns whose rows were not kept.`,
    skewed && "The clocks that timed these turns disagree, so the gaps and overlaps are not exact.",
  ].filter(Boolean);
}
