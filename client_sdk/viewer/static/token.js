// One token: how it is drawn, how wide that is, and what is known of it.

import { h, marked } from "./dom.js";
import { counted, spelledOut, whole } from "./text.js";

const DARKEST_LOGPROB = -6;
// As in the style sheet.
const TOKEN_GAP_PX = 1;
const SPECIAL_PADDING_PX = 8;

export function heat(logprob) {
  return Math.sqrt(Math.min(1, Math.max(0, logprob / DARKEST_LOGPROB)));
}

function isSpecial(row, position) {
  return row.special.has(row.ids[position]) || !row.piece(position);
}

function drawnText(row, position) {
  return row.piece(position) || `id ${row.ids[position]}`;
}

export function tokenElement(row, position) {
  const attributes = {
    "data-position": position,
    "--heat": row.isTrained(position) ? heat(row.logprob(position)) : null,
  };
  return h(
    isSpecial(row, position) ? "span.token.special" : "span.token",
    attributes,
    marked(drawnText(row, position)),
  );
}

/** A function from a position to its token's width in pixels. */
export function tokenRuler(row, font) {
  const context = Object.assign(new OffscreenCanvas(1, 1).getContext("2d"), { font });
  const letter = context.measureText("0").width;
  const widths = new Map();
  const measure = (position) => {
    const text = spelledOut(drawnText(row, position)).replaceAll("\t", "    ").replaceAll("\n", "  ");
    const width = /^[ -~]*$/.test(text) ? text.length * letter : context.measureText(text).width;
    return width + TOKEN_GAP_PX + isSpecial(row, position) * SPECIAL_PADDING_PX;
  };
  return (position) => {
    const id = row.ids[position];
    if (!widths.has(id)) widths.set(id, measure(position));
    return widths.get(id);
  };
}

export function tokenFacts(row, position) {
  const fact = (name, value) => h("span.fact", h("small", name), " ", value, " ");
  const logprob = row.logprob(position);
  const version = row.versionAt(position);
  const teacher = row.item("teacher_logprobs", position);
  const choices = row.item("sampling_mask", position);
  const place = position < row.offset ? `prompt_ids[${position}]` : `response_ids[${position - row.offset}]`;
  return [
    h("span.piece", marked(drawnText(row, position))),
    fact("id", row.ids[position]),
    fact("mask", Number(row.isTrained(position))),
    logprob !== null && [
      fact("logprob", Number(logprob.toPrecision(6))),
      fact("p", percent(Math.exp(logprob))),
    ],
    teacher !== undefined && fact("teacher", Number(teacher.toPrecision(6))),
    choices && fact("drawn from", counted(choices.length, "id")),
    version !== undefined && fact("weights", version),
    row.special.has(row.ids[position]) && fact("special", ""),
    h("span.fact", { title: `Position ${whole(position)} of the row` }, h("small", place)),
  ];
}

function percent(probability) {
  return `${Number((100 * probability).toPrecision(3))}%`;
}

export function legend() {
  const sample = (kind, ...tokens) => h(`div.line.${kind}`, h("span.gutter"), tokens);
  const shades = [0, -0.5, -2, -6].map((logprob) =>
    h("span.token", { "--heat": heat(logprob) }, ` ${logprob} `),
  );
  return h(
    "div.legend",
    { "aria-hidden": true },
    sample("context", h("span.token", "context, mask 0")),
    sample("trained", h("span.token", "trained, mask 1")),
    sample("trained", h("span.token", "logprob"), shades),
  );
}
