// Two texts, one above the other, with the words that differ marked.

import { h, marked } from "./dom.js";

// A fork's excerpts are shorter than this, and the table below grows with its square.
const COMPARED_WORDS = 1000;

export function diffBlock(before, after) {
  const [old, now] = [before, after].map((text) => text.match(/[\p{L}\p{N}_]+|[^]/gu) ?? []);
  const [keptOld, keptNow] = commonWords(old.slice(0, COMPARED_WORDS), now.slice(0, COMPARED_WORDS));
  return h(
    "div.diff",
    h("pre.before", diffSide(old, keptOld, "del")),
    h("pre.after", diffSide(now, keptNow, "ins")),
  );
}

/** For each side, the indices of a longest common subsequence. */
function commonWords(old, now) {
  const longest = Array.from({ length: old.length + 1 }, () => new Uint16Array(now.length + 1));
  for (let i = old.length - 1; i >= 0; i--) {
    for (let j = now.length - 1; j >= 0; j--) {
      longest[i][j] =
        old[i] === now[j] ? longest[i + 1][j + 1] + 1 : Math.max(longest[i + 1][j], longest[i][j + 1]);
    }
  }
  const kept = [new Set(), new Set()];
  for (let i = 0, j = 0; i < old.length && j < now.length;) {
    if (old[i] === now[j]) {
      kept[0].add(i++);
      kept[1].add(j++);
    } else if (longest[i + 1][j] >= longest[i][j + 1]) i++;
    else j++;
  }
  return kept;
}

function diffSide(words, kept, tag) {
  if (!words.length) return h("small", "nothing");
  const isChanged = (index) => index in words && !kept.has(index);
  const runs = [];
  words.forEach((word, index) => {
    // A space that two rewritten phrases happen to share would chop them up.
    const changed = isChanged(index) || (word === " " && isChanged(index - 1) && isChanged(index + 1));
    if (runs.at(-1)?.changed === changed) runs.at(-1).text += word;
    else runs.push({ changed, text: word });
  });
  return runs.map(({ changed, text }) => (changed ? h(tag, marked(text)) : text));
}
