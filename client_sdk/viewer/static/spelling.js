// A row as whole characters. A vocabulary writes a byte that is only part of one as `\xe4`.

// The first byte says how many follow. Each # is one of those.
const SEQUENCE = String.raw`\\x(?:[cd][0-9a-f]|e[0-9a-f]#|f[0-4]##)#`;
const SPLIT_CHARACTER = new RegExp(SEQUENCE.replaceAll("#", String.raw`\\x[89ab][0-9a-f]`), "g");
const UTF_8 = new TextDecoder("utf-8", { ignoreBOM: true });

export class Spelling {
  constructor(row) {
    const pieces = row.ids.map((id) => row.pieces[id] ?? `<${id}>`);
    /** The tokens as they are drawn, joined, and where each of them ends in that. */
    this.drawn = pieces.join("");
    this.ends = new Uint32Array(pieces.length);
    pieces.reduce((end, piece, position) => (this.ends[position] = end + piece.length), 0);
    this.characterOf = characterReader(row.trajectory.messages);
  }

  /** Of the tokens from `start` up to `end`. */
  text(start, end) {
    const drawn = this.drawn.slice(this.ends[start - 1] ?? 0, this.ends[end - 1]);
    return drawn.replace(SPLIT_CHARACTER, this.characterOf);
  }

  /** The tokens of each match, as `{ start, end }`, in any case. A token begins at most one match. */
  find(query) {
    // Who types an escape means what is on screen.
    const { text, offsets } = query.includes("\\x")
      ? (this.escaped ??= searchable(this.drawn, String))
      : (this.joined ??= searchable(this.drawn, this.characterOf));
    const wanted = undotted(Array.from(query, folded).join(""));
    const hits = [];
    let [start, last] = [0, 0];
    for (let at = text.indexOf(wanted); wanted && at >= 0; at = text.indexOf(wanted, at + 1)) {
      const [from, to] = [offsets[at], offsets[at + wanted.length]];
      if (from < 0 || to < 0) continue;
      while (this.ends[start] <= from) start++;
      while (this.ends[last] < to) last++;
      if (hits.at(-1)?.start !== start) hits.push({ start, end: last + 1 });
      at += wanted.length - 1;
    }
    return hits;
  }
}

/** A function from escapes to their character. Code can spell out `\xde\xad`; only the messages tell. */
function characterReader(messages) {
  const said = JSON.stringify(messages).replace(/\\+x/g, "\\x");
  const spelled = new Set(said.match(SPLIT_CHARACTER));
  const known = new Map();
  const read = (escapes) => {
    const bytes = Uint8Array.from(escapes.split("\\x").slice(1), (hex) => parseInt(hex, 16));
    const character = UTF_8.decode(bytes);
    const isInvalid = Array.from(character).length > 1;
    return isInvalid || (spelled.has(escapes) && !said.includes(character)) ? escapes : character;
  };
  return (escapes) => known.get(escapes) ?? known.set(escapes, read(escapes)).get(escapes);
}

/**
 * Folding changes lengths, so each place in `text` comes with its offset in `drawn`. That is -1 within what
 * was one character, where no match may begin or end.
 */
function searchable(drawn, characterOf) {
  const [parts, offsets] = [[], []];
  const add = (text, offset) => {
    parts.push(text);
    for (let index = 0; index < text.length; index++) offsets.push(index ? -1 : offset);
  };
  const addPlain = (text, offset) => {
    parts.push(text.toLowerCase());
    for (let index = 0; index < text.length; index++) offsets.push(offset + index);
  };
  const units = new RegExp(String.raw`(${SPLIT_CHARACTER.source})|([\0-\[\]-\x7f]+)|[^]`, "gu");
  for (const { 0: unit, 1: escapes, 2: ascii, index } of drawn.matchAll(units)) {
    const text = escapes ? characterOf(escapes) : unit;
    if (ascii || text === escapes) addPlain(text, index);
    else add(folded(text), index);
  }
  offsets.push(drawn.length);
  return { text: parts.join(""), offsets };
}

/** One form for "ß", "ẞ" and "SS", and for "é" whether or not its accent is a character of its own. */
function folded(character) {
  return undotted(character.toLowerCase().toUpperCase().toLowerCase().normalize("NFD"));
}

/** The lower case of "İ" is "i" and a second dot, which nobody types. */
function undotted(text) {
  return text.replaceAll("i\u0307", "i");
}
