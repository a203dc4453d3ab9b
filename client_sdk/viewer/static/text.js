// Numbers and strings, as the page writes them.

/** Characters that print nothing, pass for a space, or reorder their neighbours. */
export const HIDDEN = /((?:(?![ \t\n])[\p{Cc}\p{Cf}\p{Cs}\p{Z}\p{Default_Ignorable_Code_Point}]){1,64})/u;

export function codePoints(text) {
  const hex = (character) => character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
  return Array.from(text, (character) => `U+${hex(character)}`).join(" ");
}

export function spelledOut(text) {
  return text
    .split(HIDDEN)
    .map((part, index) => (index % 2 ? codePoints(part) : part))
    .join("");
}

const WHOLE = new Intl.NumberFormat("en");

export function whole(value) {
  return WHOLE.format(value);
}

export function counted(value, noun) {
  return `${whole(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/** A small value is never rounded to zero. */
export function decimal(value) {
  if (value === null || value === undefined) return "–";
  const size = Math.abs(value);
  return size && (size < 0.001 || size >= 1e6) ? value.toExponential(1) : value.toFixed(3);
}

export function signed(value) {
  return (value > 0 ? "+" : "") + decimal(value);
}

export function asText(value, indent = 0) {
  return typeof value === "string" ? value : JSON.stringify(value ?? null, null, indent);
}

/** Keeps every digit of an integer that a double cannot hold, such as a seed. */
export function parseJson(text) {
  if (!JSON.rawJSON || !/[:,[]-?\d{16,}[,}\]]/.test(text)) return JSON.parse(text);
  const isRounded = (value, source) => typeof value === "number" && /^-?\d{17,}$|^-?9\d{15}$/.test(source);
  return JSON.parse(text, (_, value, { source }) =>
    isRounded(value, source) ? JSON.rawJSON(source) : value,
  );
}
