// Which columns of a table fit the window, and how their cells are drawn.
// A column is a field with `{ width?, grows?, rank?, isQuiet?, label?, show?, isUncut? }`. One that has no
// width or is quiet appears only while the list is sorted or bounded by it. Where room is short, high ranks
// go first. A column is widened to hold its numbers whole, and its text too if it `isUncut`.

import { h } from "./dom.js";
import { valueOf } from "./fields.js";
import { asText, whole } from "./text.js";

const USUAL_WIDTH = 120;
// A line's padding and the scroll bar.
const MARGIN = 24;
const CELL_CHARS = 300;
const NUMERAL = /^[-+.\de]{1,24}$/;

/** `named` are the fields that the list is sorted or bounded by. */
export function fittingColumns({ columns, items }, named, room) {
  const isNamed = (column) => named.some((field) => field.name === column.name);
  const keys = new Map(named.filter((field) => field.isMixed).map((field) => [field.name, field]));
  const all = [...columns, ...keys.values()];
  const wanted = all
    .filter((column) => (column.width && !column.isQuiet) || isNamed(column))
    .map((column) => withOwnHeading({ ...column, width: columnWidth(column, items) }, all));
  const rankOf = (column) => Math.min(column.rank ?? Infinity, isNamed(column) ? 0.5 : Infinity);
  let left = room - MARGIN;
  const fitting = wanted
    .toSorted((a, b) => rankOf(a) - rankOf(b) || 0)
    .filter((column) => (left -= column.width) >= 0 || column.rank === 0);
  return wanted.filter((column) => fitting.includes(column)).sort((a, b) => !!a.grows - !!b.grows);
}

/** A metric or a metadata key can have the name of another column. */
function withOwnHeading(column, columns) {
  const { name, label, width } = column;
  const isTaken = columns.some((other) => other.name !== name && (other.label ?? other.name) === label);
  if (!isTaken || !name.includes("/")) return column;
  return { ...column, label: name, width: Math.max(width, widest([cell(column, {}, name)])) };
}

/** It is measured once, on one item of each length. */
export function columnWidth(column, items) {
  const lengthOf = (item) => {
    const value = valueOf(column, item);
    if (column.isUncut) return String(value);
    if (column.isMixed) return NUMERAL.test(asText(value)) ? asText(value).length : null;
    return magnitudeOf(value);
  };
  const cellOf = (item) => cell(column, {}, cellContent(column, item));
  const isProse = column.text && !column.isUncut;
  column.needs ??= isProse ? 0 : widest(oneOfEach(items, lengthOf).map(cellOf));
  return Math.max(column.width ?? USUAL_WIDTH, column.needs);
}

/** The same for numbers that are written with as many characters. */
export function magnitudeOf(value) {
  // From 999.9995 on, a number is rounded up to another digit.
  const digits = (size) => Math.floor(Math.log10(size));
  const size = Math.abs(value);
  return `${value === null} ${value < 0} ${[size, size + 0.0005, size + 0.05].map(digits)}`;
}

/** Less those whose key is null. */
export function oneOfEach(items, keyOf) {
  const byKey = new Map(items.map((item) => [keyOf(item), item]));
  byKey.delete(null);
  return [...byKey.values()];
}

/** In pixels, if nothing limits them. */
export function widest(elements) {
  const probe = document.body.appendChild(h("div.probe", elements));
  const { width } = probe.getBoundingClientRect();
  probe.remove();
  return Math.ceil(width);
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
