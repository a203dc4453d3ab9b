// Breaks a row into lines of tokens, with a heading wherever the mask, the turn or the weights change.

import { counted, decimal } from "./text.js";
import { SPARE_LINES } from "./virtual.js";

/** Lines are `{ kind, start, end }`. A heading has a `label` and no tokens, and an image an `image`. */
export function layOut(row, turns, width, widthOf) {
  const lines = [];
  let version = null;
  for (const stretch of stretches(row)) {
    const { start, turn, kind } = stretch;
    const heading = (kind, label, detail) => lines.push({ kind, start, end: start, label, detail });
    if (turn?.fork && start === turn.start) lines.push({ kind: "fork", start, end: start, turn });
    const isUpdate = stretch.version !== undefined && version !== null && stretch.version !== version;
    if (isUpdate) heading("weights", "weights updated", `${version} → ${stretch.version}`);
    version = stretch.version ?? version;
    if (!isUpdate || start === turn.start) heading(kind, ...describeStretch(stretch, row, turns));
    let from = start;
    for (const image of row.images.filter((image) => start <= image.start && image.end <= stretch.end)) {
      wrap(lines, row, { kind, start: from, end: image.start }, width, widthOf);
      lines.push({ kind, start: image.start, end: image.end, image });
      // Room for the picture. With more, its own line would be gone while these are still in sight.
      lines.push(...Array(SPARE_LINES).fill({ kind, start: image.end, end: image.end }));
      from = image.end;
    }
    wrap(lines, row, { ...stretch, start: from }, width, widthOf);
  }
  return lines;
}

/** The mask decides what is shown as trained. The turns only name it. */
function* stretches(row) {
  const cuts = new Set([row.offset, row.length]);
  for (const { start, end } of row.turns.flatMap((turn) => [turn, ...turn.weight_versions]))
    cuts.add(start).add(end);
  for (let start = 0, end = 1, next = 0; end <= row.length; end++) {
    if (!cuts.has(end) && row.isTrained(end) === row.isTrained(start)) continue;
    while (row.turns[next]?.end <= start) next++;
    const turn = row.turns[next]?.start <= start ? row.turns[next] : null;
    const version = turn?.weight_versions.find((span) => span.start <= start && start < span.end)?.version;
    yield { start, end, turn, version, kind: row.isTrained(start) ? "trained" : turn ? "masked" : "context" };
    start = end;
  }
}

function describeStretch({ start, end, turn, kind, version }, row, turns) {
  if (!turn)
    return [kind === "context" && start < row.offset ? "prompt" : kind, counted(end - start, "token")];
  const home = turns.get(turn.id);
  const isShared = home.row !== row && home.row.isTrained(start);
  const untrained = row.isFrozen ? "frozen" : "masked";
  const shared = `context here, ${home.row.isLeftOut ? "left out with" : `${row.use} in`} ${home.row.name}`;
  const own = row.isLeftOut ? "left out of exports" : row.use;
  const state = kind === "trained" ? own : isShared ? shared : untrained;
  const details = [
    state,
    counted(turn.end - turn.start, "token"),
    turn.finish_reason,
    Number.isFinite(turn.reward) && `reward ${decimal(turn.reward)}`,
    version && `weights ${version}`,
  ];
  return [`turn ${turn.number}`, details.filter(Boolean).join(" · ")];
}

function wrap(lines, row, { start, end, kind }, width, widthOf) {
  for (let position = start, used = 0; position < end; position++) {
    used += widthOf(position);
    const isLast = position + 1 === end || row.piece(position)?.endsWith("\n");
    if (!isLast && used + widthOf(position + 1) <= width) continue;
    lines.push({ kind, start, end: position + 1 });
    [start, used] = [position + 1, 0];
  }
}
