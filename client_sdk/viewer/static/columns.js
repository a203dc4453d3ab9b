// Which columns of a table fit the window, and how their cells are drawn.
// A column is a field with `{ width?, grows?, rank?, isQuiet?, label?, show? }`. One that has no width or is
// quiet appears only while the list is sorted or bounded by it. Where room is short, high ranks go first.

import { h } from "./dom.js";
import { valueOf } from "./fields.js";
import { whole } from "./text.js";

const USUAL_WIDTH = 120;
// A line's padding and the scroll bar.
const MARGIN = 24;
const CELL_CHARS = 300;

/** `named` are the fields that the list is sorted or bounded by. */
export function fittingColumns(columns, named, room) {
  const isNamed = (column) => named.some((field) => field.name === column.name);
  const keys = new Map(named.filter((field) => field.isMixed).map((field) => [field.name, field]));
  const wanted = [...columns, ...keys.values()]
    .filter((column) => (column.width && !column.isQuiet) || isNamed(column))
    .map((column) => ({ ...column, width: column.width ?? USUAL_WIDTH }));
  const rankOf = (column) => Math.min(column.rank ?? Infinity, isNamed(column) ? 0.5 : Infinity);
  let left = room - MARGIN;
  const fitting = wanted
    .toSorted((a, b) => rankOf(a) - rankOf(b) || 0)
    .filter((column) => (left -= column.width) >= 0 || column.rank === 0);
  return wanted.filter((column) => fitting.includes(column)).sort((a, b) => !!a.grows - !!b.grows);
}

export function tracksOf(columns) {
  return columns.map(({ width, grows }) => (grows ? `minmax(${width}px, 1fr)` : `${width}px`)).join(" ");
}

export function cell(column, attributes, ...content) {
  return h(column.text || column.isMixed ? "div.td" : "div.td.number", attributes, content);
}

export function cellContent(column, item) {
  const value = valueOf(column, item);
  if (column.show) return column.show(value, item);
  if (column.format) return column.format(value);
  if (value === null) return "";
  return column.text ? excerpt([value].flat().join(", ")) : whole(value);
}

/** More than any cell has room for. */
export function excerpt(text) {
  return text.slice(0, CELL_CHARS).toWellFormed();
}

export function unlessZero(count) {
  return count ? whole(count) : "";
}
