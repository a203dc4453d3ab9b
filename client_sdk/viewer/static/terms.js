// Reads and writes the terms in the filter box: `status=ok "metrics/unit tests" > 0.5 some words`.

const OPERATOR = /[<>=!~]*[<>=≤≥≠][<>=]*/y;
const SPELLINGS = { "==": "=", "≠": "!=", "≤": "<=", "≥": ">=" };
const QUOTES = ['"“”„«»', "'‘’‚"];
// A quote opens only where a name or a value can begin, and closes only where one can end.
// Any other is text, as in `don't` and `print("hi")`.
const AFTER_QUOTE = /^$|[\s<>=!≤≥≠/.]/;
const TAG = /<[^\s=\d.+-]\S*>(?!\S)/y;
const ESCAPE = /\\(?:([\\"“”„«»'‘’‚])|u\{([\da-f]{1,4})\})/iy;

/**
 * Each is `{ source, name?, operator?, value, isQuoted, isOpen }`. One with no operator is text to look for.
 * `isOpen` says that a quote is not closed.
 */
export function termsOf(query) {
  const reader = new TermReader(query);
  const terms = [];
  for (reader.take(/\s*/y); reader.at < query.length; reader.take(/\s*/y)) {
    const start = reader.at;
    terms.push({ ...reader.term(), source: query.slice(start, reader.at).trim() });
  }
  return terms;
}

/** A name or a value, written so that it is read back as it is. */
export function quoted(text) {
  if (/^[\p{L}\p{M}\p{N}_@/.:+-]+$/u.test(text)) return text;
  const escape = (character) => `\\u{${character.charCodeAt(0).toString(16)}}`;
  return `"${text.replace(/[\\"“”„«»]/g, "\\$&").replace(/\p{Cc}/gu, escape)}"`;
}

class TermReader {
  at = 0;

  constructor(query) {
    this.query = query;
  }

  peek(pattern) {
    pattern.lastIndex = this.at;
    return pattern.exec(this.query);
  }

  take(pattern) {
    const found = this.peek(pattern);
    if (found) this.at += found[0].length;
    return found;
  }

  term() {
    if (this.peek(TAG)) return { value: this.take(TAG)[0] };
    const first = this.word({ isName: true });
    const end = this.at;
    const isSpaced = this.take(/\s+/y);
    const operator = !(isSpaced && this.peek(TAG)) && this.take(OPERATOR)?.[0];
    if (operator) return { name: first.value, operator: SPELLINGS[operator] ?? operator, ...this.operand() };
    this.at = end;
    return first;
  }

  operand() {
    // In `reward> status=ok`, the first value has yet to be typed.
    const start = this.at;
    const isNextTerm = this.take(/\s+/y) && this.word({ isName: true }) && this.peek(OPERATOR);
    this.at = start;
    if (isNextTerm) return { value: "" };
    this.take(/\s*/y);
    return this.word({ isName: false });
  }

  word({ isName }) {
    const word = { value: "", isQuoted: false, isOpen: false };
    while (this.peek(/\S/y) && !(isName && this.peek(OPERATOR))) {
      const mayOpen = word.value === "" || (isName && /[/.]/.test(this.query[this.at - 1]));
      const quotes = mayOpen && QUOTES.find((quotes) => quotes.includes(this.query[this.at]));
      if (quotes) this.inQuotes(word, quotes);
      else word.value += this.query[this.at++];
    }
    return word;
  }

  inQuotes(word, quotes) {
    word.isQuoted = true;
    for (this.at++; this.at < this.query.length;) {
      const [, escaped, code] = this.take(ESCAPE) ?? [];
      const character = escaped ?? (code ? String.fromCharCode(parseInt(code, 16)) : this.query[this.at++]);
      if (!escaped && quotes.includes(character) && AFTER_QUOTE.test(this.query.charAt(this.at))) return;
      word.value += character;
    }
    word.isOpen = true;
  }
}
