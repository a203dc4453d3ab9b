// One session's rows: the tree on the left, a row in the middle, explanations on the right.
// All of them follow one cursor.

import { addressOf, placeAt } from "./address.js";
import { fill, h, paged } from "./dom.js";
import { Finder } from "./finder.js";
import { forkCard } from "./forks.js";
import { imagesByPart } from "./images.js";
import { messagesAround } from "./messages.js";
import { Minimap } from "./minimap.js";
import { turnsOf } from "./row.js";
import { Surprises } from "./surprises.js";
import { counted, whole } from "./text.js";
import { Timeline } from "./timeline.js";
import { legend } from "./token.js";
import { TokenPane } from "./tokens.js";
import { TurnTree } from "./tree.js";
import { replyTag, rowLabel, rowPanel, turnPanel } from "./turn.js";
import { clamp } from "./virtual.js";
import { panel } from "./widgets.js";

const FORKS_AT_ONCE = 10;

export class Explorer {
  /** `totals` is for the timeline. */
  constructor(route, rows, aside, totals) {
    Object.assign(this, { route, rows, turns: turnsOf(rows) });
    this.forks = [...this.turns.values()].filter((turn) => turn.fork);
    const jump = (position) => this.goTo(this.row, position);
    this.tree = new TurnTree(this.turns, (turn) => this.goToTurn(turn));
    this.tokens = new TokenPane(this.turns, (position) => this.goTo(this.row, position, false));
    this.minimap = new Minimap(jump);
    this.timeline = new Timeline(this.turns, totals, (turn) => this.goToTurn(turn, turn.row));
    this.surprises = new Surprises(rows);
    this.finder = new Finder(
      () => this,
      (hit) => {
        // A match is of tokens, such as those of the template, which no message need hold.
        if (hit && this.mode !== "tokens") this.showMode("tokens");
        if (hit) jump(hit.start);
        this.tokens.mark(this.row, hit);
      },
    );
    this.messages = h("div.scroll.messages", { tabindex: 0 });
    this.modes = ["tokens", "messages"].map((mode) =>
      h("button", { onclick: () => this.setMode(mode) }, mode),
    );
    const options = rows.map((row) => h("option", rowLabel(row, rows)));
    this.picker = h(
      "select",
      { "aria-label": "Row", onchange: () => this.goToRow(this.picker.selectedIndex) },
      options,
    );
    this.explanation = h("div");
    const toolbar = h("div.toolbar", this.picker, h("div.segments", this.modes), this.finder.element);
    this.middle = h("section.row", toolbar, this.minimap.element, this.tokens.element, this.messages);
    this.element = h(
      "div.explorer",
      h(
        "nav.turns",
        h("h2", `${counted(this.turns.size, "turn")} in ${counted(rows.length, "row")}`),
        this.tree.element,
        legend(),
      ),
      this.middle,
      h("aside", { tabindex: 0 }, this.explanation, aside),
    );
  }

  get keys() {
    return [
      ...(this.mode === "tokens" ? this.tokens.keys : []),
      ...this.tree.keys,
      ...this.timeline.keys,
      [["]"], "Next row", () => this.goToRow(this.row.index + 1)],
      [["["], "Previous row", () => this.goToRow(this.row.index - 1)],
      [["f"], "Next fork", () => this.goToNextFork()],
      [["s"], "Least likely token of all rows, then the next", () => this.goToSurprise(1)],
      [["S"], "The one before it", () => this.goToSurprise(-1)],
      [["m"], "Tokens or messages", () => this.setMode(this.mode === "tokens" ? "messages" : "tokens")],
      [["/"], "Find in the row", () => this.finder.input.select()],
    ];
  }

  mounted() {
    const { row, cursor } = placeAt(this.route, this.rows);
    Object.assign(this, { row, cursor: cursor ?? this.firstOwnToken(row) });
    this.setMode(this.route.params.as === "messages" ? "messages" : "tokens");
    this.isMounted = true;
  }

  setMode(mode) {
    this.showMode(mode);
    this.focus();
  }

  showMode(mode) {
    this.mode = mode;
    this.route.update({ as: mode === "messages" ? mode : null });
    for (const button of this.modes) button.ariaPressed = button.textContent === mode;
    this.tokens.element.hidden = mode !== "tokens";
    this.messages.hidden = mode !== "messages";
    this.turn = null;
    this.goTo(this.row, this.cursor);
  }

  focus() {
    (this.mode === "tokens" ? this.tokens.list.element : this.messages).focus({ preventScroll: true });
  }

  goTo(row, position, jump = true) {
    Object.assign(this, { row, cursor: clamp(position, 0, row.length - 1) });
    this.route.update(addressOf(this.route, row, this.cursor));
    this.picker.selectedIndex = row.index;
    this.minimap.show(row, this.cursor);
    if (this.mode === "tokens") this.tokens.show(row, this.cursor, jump);
    // In a small window the page scrolls. It opens at its top, for an error, and then follows the cursor.
    if (this.isMounted) this.middle.scrollIntoView({ block: "nearest" });
    const turn = row.turnAt(this.cursor);
    if (turn === this.turn) return;
    this.turn = turn;
    this.tree.show(row, turn);
    this.timeline.show(turn);
    this.explain();
    if (this.mode === "messages") this.showMessages();
  }

  /** Stays in the `preferred` row if that has the turn. */
  goToTurn({ id, row, start }, preferred = this.row) {
    this.goTo(preferred.turns.some((turn) => turn.id === id) ? preferred : row, start);
    this.focus();
  }

  goToRow(index) {
    const row = this.rows[clamp(index, 0, this.rows.length - 1)];
    this.goTo(row, this.firstOwnToken(row));
  }

  /** Where the first turn that is in no earlier row starts. */
  firstOwnToken(row) {
    return row.turns.find((turn) => this.turns.get(turn.id) === turn)?.start ?? 0;
  }

  goToNextFork() {
    const next = this.forks.findIndex((turn) => turn.id === this.turn?.id) + 1;
    if (!this.forks.length) return;
    this.goToTurn(this.forks[next % this.forks.length]);
    // Of a card that is taller than its pane, the title matters most.
    for (const part of [".fork-card", ".fork-card h3"])
      this.explanation.querySelector(part).scrollIntoView({ block: "nearest" });
  }

  goToSurprise(by) {
    const next = this.surprises.step(by, this.row, this.cursor);
    if (this.mode !== "tokens") this.setMode("tokens");
    if (!next) return this.tokens.remark("no token is trained");
    this.goTo(next.row, next.position);
    const { rank, ranked } = this.surprises;
    return this.tokens.remark(`least likely ${whole(rank + 1)} of ${whole(ranked.length)}`);
  }

  /** The current turn's fork comes first. */
  explain() {
    const forks = this.forks.toSorted((a, b) => (b.id === this.turn?.id) - (a.id === this.turn?.id));
    const follow = (row, position) => {
      this.goTo(row, position);
      this.focus();
    };
    const cards = paged(forks, FORKS_AT_ONCE, (turn) => forkCard(turn, this.turns, follow));
    fill(
      this.explanation,
      rowPanel(this.row),
      this.turn && turnPanel(this.turn),
      panel(counted(forks.length, "fork"), cards),
    );
  }

  showMessages() {
    const { replies, trajectory } = this.row;
    const turnOf = new Map(Array.from(replies, ([turn, index]) => [index, turn]));
    const tag = (index) => {
      const turn = turnOf.get(index);
      return turn && replyTag(this.row, turn);
    };
    const current = replies.get(this.turn) ?? 0;
    fill(
      this.messages,
      messagesAround(trajectory.messages, current, { tag, images: imagesByPart(trajectory) }),
    );
    const message = this.messages.querySelector(`[data-message="${current}"]`);
    message?.classList.add("current");
    // Unlike `scrollIntoView`, this leaves the page where it is.
    if (message) this.messages.scrollTop = Math.min(message.offsetTop, scrollToEndOf(message, this.messages));
  }
}

function scrollToEndOf({ offsetTop, offsetHeight }, { scrollTop, clientHeight }) {
  return Math.max(scrollTop, offsetTop + offsetHeight - clientHeight);
}
