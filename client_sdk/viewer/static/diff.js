// Two texts, one above the other, with the words that differ marked.

import { h, marked } from "./dom.js";
import { counted } from "./text.js";
import { SOLID_RUN, commonRuns, wordsOf } from "./words.js";

const WHOLE_STRETCH_CHARS = 700;
const CHARS_AT_EACH_END = 160;

/** `isCut` says of each text that it goes on past its end, and may there have what the other one ends in. */
export function diffBlock(before, after, isCut = [false, false]) {
  const [old, now] = [before, after].map(wordsOf);
  // The cut may be in the middle of a word.
  const ends = [old, now].map((words, side) => (isCut[side] ? `${words.pop()}…` : ""));
  const runs = commonRuns(old, now);
  const lastSolid = runs.findLast((run) => run.length >= SOLID_RUN || run.old + run.now === 0);
  const side = (words, name, isOtherCut, tag) => {
    const known = isOtherCut ? (lastSolid?.[name] ?? 0) + (lastSolid?.length ?? 0) : words.length;
    const parts = [];
    let at = 0;
    const add = (end, wrap) => {
      if (end > at) parts.push(abridged(words.slice(at, end).join(""), wrap));
      at = end;
    };
    const changed = (text) => h(tag, marked(text));
    for (const run of runs.filter((run) => run[name] < known)) {
      add(run[name], changed);
      add(run[name] + run.length, String);
    }
    add(known, changed);
    add(words.length, (text) => h("span.uncompared", text));
    return parts.length ? parts : h("small", "nothing");
  };
  return h(
    "div.diff",
    h("pre.before", side(old, "old", isCut[1], "del"), ends[0]),
    h("pre.after", side(now, "now", isCut[0], "ins"), ends[1]),
  );
}

/** Whole messages, whose words are not compared. A side without any is left out. */
export function messagesBlock(before, after) {
  return h("div.diff", before ? h("pre.before", before) : null, after ? h("pre.after", after) : null);
}

/** Text that is neither taken away nor added. */
export function quoteBlock(text) {
  return h("div.diff", h("pre", text));
}

function abridged(text, wrap) {
  const characters = Array.from(text);
  if (characters.length <= WHOLE_STRETCH_CHARS) return wrap(text);
  return [
    wrap(characters.slice(0, CHARS_AT_EACH_END).join("")),
    h("small.omitted", counted(characters.length - 2 * CHARS_AT_EACH_END, "more character")),
    wrap(characters.slice(-CHARS_AT_EACH_END).join("")),
  ];
}
