// What a list's lines can be filtered and sorted by. A field is `{ name, text?, value?, format?, read? }`.
// A value is a number unless the field has `text` or `isMixed`, and an array stands for each of its items.
// `format` writes a number as its cell does, and `read` reads one that is not written as a number.

import { quoted } from "./terms.js";
import { asText } from "./text.js";

const METADATA = "metadata/";
const NAMES_IN_A_HINT = 40;

export function valueOf(field, item) {
  return (field.value ? field.value(item) : item[field.name]) ?? null;
}

export function valuesOf(field, item) {
  const values = [valueOf(field, item)].flat(Infinity);
  return values.length ? values : [null];
}

/** One of `columns`, or a key that some item's `metadata` has. */
export function fieldNamed(name, { columns, items }) {
  const column = columns.find((column) => column.name === name);
  if (column) return column;
  if (!name.startsWith(METADATA)) return columns.find((column) => isSameText(column.name, name));
  const path = name.slice(METADATA.length).normalize();
  const value = (item) => atPath(item.metadata, path);
  if (!items.some((item) => value(item) !== undefined)) return undefined;
  return { name, label: path, isMixed: true, value, show: (value) => value !== null && asText(value) };
}

export function isSameText(one, other) {
  return one === other || one.normalize() === other.normalize();
}

/** Says that there is no such field, and which there are. */
export function noField(name, { columns, items }) {
  const isKey = name.startsWith(METADATA);
  const keys = new Set(items.flatMap((item) => Object.keys(item.metadata ?? {})));
  const names = isKey
    ? Array.from(keys, (key) => quoted(METADATA + key))
    : [...columns.map((column) => quoted(column.name)), ...(keys.size ? [`${METADATA}KEY`] : [])];
  if (!names.length) return `No field "${name}". Nothing in this list has metadata.`;
  const more = names.length > NAMES_IN_A_HINT ? ", …" : "";
  return `No field "${name}". Use ${names.slice(0, NAMES_IN_A_HINT).join(", ")}${more}; or put text in quotes.`;
}

/** A slash or a dot leads to a nested key, unless it is part of a key. */
function atPath(value, path) {
  if (typeof value !== "object" || value === null) return undefined;
  for (const [given, inner] of Object.entries(value)) {
    const key = given.normalize();
    if (key === path) return inner;
    const leadsOn = path.startsWith(key) && "/.".includes(path[key.length]);
    const found = leadsOn ? atPath(inner, path.slice(key.length + 1)) : undefined;
    if (found !== undefined) return found;
  }
  return undefined;
}

/** Missing values come last either way, and in a mixed field numbers come before text. */
export function sortedBy(items, field, direction) {
  const keyOf = (value) => {
    if (value === null || value.length === 0) return [2, 0];
    return typeof value === "number" ? [0, value] : [1, asText(value)];
  };
  return items
    .map((item) => [...keyOf(valueOf(field, item)), item])
    .sort(([kind, a], [other, b]) => kind - other || direction * ((a > b) - (a < b)))
    .map(([, , item]) => item);
}
