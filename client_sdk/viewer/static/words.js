// The words that two texts have in common.

// These scripts put no space between words, so each character counts as one.
const UNSPACED = ["Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan"]
  .map((script) => String.raw`\p{sc=${script}}`)
  .join("");
// A tag is one word, or the "<" of a dropped `<think>` would pass for that of the tag after it.
const MARKUP = String.raw`</?[\w|｜▁]+>`;
const WORD = new RegExp(String.raw`${MARKUP}|(?:(?![${UNSPACED}ー])[\p{L}\p{N}\p{M}_])+|[^]\p{M}*`, "gu");
// These two keep the time near linear where long texts have little but common words in common.
const PLACES_A_WORD = 64;
const LONG_TEXT_WORDS = 2000;
/** So many words and spaces in a row are not the same by chance. */
export const SOLID_RUN = 6;

export function wordsOf(text) {
  return text.match(WORD) ?? [];
}

/**
 * Runs `{ old, now, length }` of equal words, in order. The longest is taken first, and then those on either
 * side of it. So a kept passage stays whole, though a dropped one may have the same words.
 */
export function commonRuns(old, now) {
  const all = { old: [0, old.length], now: [0, now.length] };
  const head = grownRun(old, now, all, 0, 0);
  const rest = partAfter(all, head);
  const tail = grownRun(old, now, rest, old.length, now.length);
  const [runs, pending] = [[head, tail], [partBefore(rest, tail)]];
  while (pending.length) {
    const part = pending.pop();
    const run = longestRun(old, now, part);
    const isLong = [part.old, part.now].every(([start, end]) => end - start > LONG_TEXT_WORDS);
    if (run.length < (isLong ? SOLID_RUN : 1)) continue;
    runs.push(run);
    pending.push(partBefore(part, run), partAfter(part, run));
  }
  return runs.filter((run) => run.length).sort((a, b) => a.old - b.old);
}

function partBefore(part, run) {
  return { old: [part.old[0], run.old], now: [part.now[0], run.now] };
}

function partAfter(part, run) {
  return { old: [run.old + run.length, part.old[1]], now: [run.now + run.length, part.now[1]] };
}

function longestRun(old, now, part) {
  const places = Map.groupBy(now.slice(...part.now).keys(), (index) => now[part.now[0] + index]);
  // A space that two rewritten phrases happen to share would chop them up.
  places.delete(" ");
  const readUpTo = new Map();
  let longest = { length: 0 };
  for (let i = part.old[0]; i < part.old[1]; i++) {
    for (const index of places.get(old[i])?.slice(0, PLACES_A_WORD) ?? []) {
      const j = part.now[0] + index;
      if (i < readUpTo.get(j - i)) continue;
      const run = grownRun(old, now, part, i, j);
      readUpTo.set(j - i, run.old + run.length);
      if (run.length > longest.length) longest = run;
    }
  }
  return longest;
}

/** The equal words on both sides of the places `i` and `j`, within `part`. */
function grownRun(old, now, part, i, j) {
  while (i > part.old[0] && j > part.now[0] && old[i - 1] === now[j - 1]) [i, j] = [i - 1, j - 1];
  let length = 0;
  while (i + length < part.old[1] && j + length < part.now[1] && old[i + length] === now[j + length])
    length++;
  return { old: i, now: j, length };
}
