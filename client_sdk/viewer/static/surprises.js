// Steps through the trained tokens of all rows, from the least likely.

export class Surprises {
  constructor(rows) {
    this.rows = rows;
  }

  get ranked() {
    return (this.sorted ??= this.rows
      .flatMap((row) => row.trainedPositions.map((at) => ({ row, position: at, logprob: row.logprob(at) })))
      .sort((a, b) => a.logprob - b.logprob));
  }

  /** The next or the previous one, if the cursor is still on the last that was given. If not, the first. */
  step(by, row, cursor) {
    const { ranked } = this;
    this.rank = this.isAt(row, cursor) ? (this.rank + by + ranked.length) % ranked.length : 0;
    return ranked[this.rank];
  }

  isAt(row, cursor) {
    const last = this.sorted?.[this.rank];
    return last?.row === row && last.position === cursor;
  }

  /** Takes that token for the last that was given. */
  resume(row, cursor) {
    this.rank = this.ranked.findIndex((token) => token.row === row && token.position === cursor);
  }
}
