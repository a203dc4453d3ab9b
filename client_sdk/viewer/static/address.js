// A place among the rows, as the URL has it. A saved episode names its row by number. A live session's rows
// are renumbered as it grows, so there `turn` is the cursor's turn and `until` the row's last, if another.

export function addressOf(route, row, cursor) {
  if (!("session" in route.params)) return { row: row.index, token: cursor };
  const [turn, last] = [row.turnAt(cursor), row.turns.at(-1)];
  return { row: null, turn: turn?.id, until: last === turn ? null : last.id, token: cursor };
}

/** The row and the cursor that the URL names. The cursor is null if it names none. */
export function placeAt(route, rows) {
  const { turn: id, until } = route.params;
  const holders = rows.filter((row) => row.turns.some((turn) => turn.id === id));
  if (!holders.length) {
    const row = rows[route.index("row", rows.length) ?? 0];
    return { row, cursor: id ? null : route.index("token", row.length) };
  }
  const row = rowUpTo(until, holders) ?? rowUpTo(id, holders);
  const token = route.index("token", row.length);
  const isInTurn = token !== null && row.turnAt(token).id === id;
  return { row, cursor: isInTurn ? token : row.turns.find((turn) => turn.id === id).start };
}

/** The row that ends with that turn, or else the first that has gone on from it. */
function rowUpTo(id, rows) {
  return (
    rows.find((row) => row.turns.at(-1).id === id) ??
    rows.find((row) => row.turns.some((turn) => turn.id === id))
  );
}
