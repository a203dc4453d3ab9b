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

// Two ways to add up a mean differ in its last digits, which must not decide how it is rounded.
const TRUSTED_DIGITS = 12;
// Anything smaller is taken for the error of floating-point sums, as in 0.1 + 0.2 - 0.3.
const NOISE = 1e-9;
const FORMATS = new Map();

/** The rule is that of `formats/numbers.py`: a half is rounded away from zero, and zero has no sign. */
function rounded(value, places, notation) {
  const key = notation + places;
  if (!FORMATS.has(key)) {
    const digits = { minimumFractionDigits: places, maximumFractionDigits: places, useGrouping: false };
    FORMATS.set(key, new Intl.NumberFormat("en", { notation, signDisplay: "negative", ...digits }));
  }
  return FORMATS.get(key).format(value.toPrecision(TRUSTED_DIGITS));
}

export function fixed(value, places) {
  return Number.isFinite(value) ? rounded(value, places, "standard") : "–";
}

/** With three places. Only noise is rounded to zero, and a huge value stays short. */
export function decimal(value) {
  const size = Number.isFinite(value) && Math.abs(value.toPrecision(TRUSTED_DIGITS));
  if (size < NOISE || (size >= 0.001 && size < 1e6)) return fixed(value, 3);
  return rounded(value, 1, "scientific").replace("E-", "e-").replace("E", "e+");
}

export function denoised(value) {
  return value && Math.abs(value) < NOISE ? 0 : value;
}

export function signed(value) {
  return (value >= NOISE ? "+" : "") + decimal(value);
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
