// Which lines of a list a filter keeps, and in what order. Every term must hold.
// A list is `{ noun, items, columns, order?, cutOff? }`; its columns are fields.

import { fieldNamed, isSameText, noField, sortedBy, valuesOf } from "./fields.js";
import { quoted, termsOf } from "./terms.js";
import { asText, counted, whole } from "./text.js";

// Each takes the sign of a value less the wanted one, or NaN where the two cannot be compared.
const OPERATORS = {
  "=": (sign) => sign === 0,
  "<": (sign) => sign < 0,
  "<=": (sign) => sign <= 0,
  ">": (sign) => sign > 0,
  ">=": (sign) => sign >= 0,
};
const NUMBER = /^[+-]?(\d+\.?\d*|[1-9]\d{0,2}(,\d{3})+|\.\d+)(e[+-]?\d+)?$/i;
const NO_VALUE = /^(none|null|–)$/i;
const CONNECTIVE = /^(AND|OR|NOT|&&?|\|\|?|[()])$/;
const CONNECTIVE_WORD = /^(and|or|not)$/i;
const NO_OR = 'There is no "or"';
const VALUES_IN_A_HINT = 8;

class QueryError extends Error {}

/**
 * `shown` are the lines, and `fields` those that the order names or the filter lets vary. `notes` say what
 * was left out, and `problem` why no line is shown.
 */
export function arrange(list, { filter = "", sort = list.order }) {
  const terms = termsOf(filter);
  const notes = terms.map(unfinished).filter(Boolean);
  if (terms.some(({ source }) => /^or$/i.test(source))) notes.push(`${NO_OR}, so that word is looked for.`);
  const order = sort && fieldNamed(sort.replace(/^-/, ""), list);
  if (sort && !order) notes.push(`Not sorted: there is no field "${sort.replace(/^-/, "")}".`);
  try {
    refuseConnectives(terms);
    const tests = terms.map((term) => compile(term, list)).filter(Boolean);
    const kept = list.items.filter((item) => tests.every((test) => test.holds(item)));
    return {
      shown: order ? sortedBy(kept, order, sort.startsWith("-") ? -1 : 1) : kept,
      fields: [order, ...tests.map((test) => test.varies && test.field)].filter(Boolean),
      notes: [...notes, ...unsearched(list, tests)],
      problem: kept.length ? null : whyNothing(list, tests),
    };
  } catch (error) {
    if (!(error instanceof QueryError)) throw error;
    return { shown: [], fields: [], notes: [], problem: error.message };
  }
}

/** `query` with `replacement` in place of its terms on the field `name`, or with neither if they are alike. */
export function toggled(query, name, replacement) {
  const terms = termsOf(query).filter((term) => !term.isOpen);
  const sources = (isOwn) =>
    terms.filter((term) => (term.name === name) === isOwn).map((term) => term.source);
  return [...sources(false), sources(true).join(" ") === replacement ? "" : replacement].join(" ").trim();
}

/** A number for a term that means just this number, and not all that `format` rounds to it. */
export function exactly(value, format) {
  const text = String(value);
  return text === format(value) ? text.replace(/e|$/, "0$&") : text;
}

function unfinished({ source, operator, value, isQuoted, isOpen }) {
  if (isOpen) return `The quote in ${source} is not closed, so this term is left out.`;
  return operator && !value && !isQuoted && `${source} has no value yet, so this term is left out.`;
}

/** In lower case, a word can be part of a text, as in `file not found`. Before a comparison it is not. */
function refuseConnectives(terms) {
  const joins = ({ source }, index) =>
    CONNECTIVE.test(source) || (CONNECTIVE_WORD.test(source) && terms[index + 1]?.operator);
  const { source } = terms.find(joins) ?? {};
  if (!source) return;
  const rule = `${NO_OR}. Nothing joins or groups terms: all must hold.`;
  throw new QueryError(`${rule} For the text ${source}, use quotes.`);
}

function compile(term, list) {
  const { source, name, operator } = term;
  if (!operator) return term.isOpen ? null : search(term, list);
  if (!name) throw new QueryError(`${source} names no field. To look for text, put it in quotes.`);
  const field = fieldNamed(name, list);
  if (!field) throw new QueryError(noField(name, list));
  const accepts = OPERATORS[operator === "!=" ? "=" : operator];
  if (!accepts)
    throw new QueryError(`No operator "${operator}". Use =, !=, <, <=, > or >=; or put text in quotes.`);
  if (unfinished(term)) return null;
  const signOf = comparer(field, term);
  const holds = (item) =>
    valuesOf(field, item).some((value) => accepts(signOf(value))) !== (operator === "!=");
  return { source, field, holds, varies: operator !== "=" };
}

function comparer(field, { name, operator, value: given, isQuoted }) {
  const isNumeric = !field.text && !field.isMixed;
  if (NO_VALUE.test(given) && (isNumeric || !isQuoted)) {
    if (!["=", "!="].includes(operator)) throw new QueryError(`"${given}" goes only with = and !=.`);
    return (value) => (value === null || value === "" || value === given ? 0 : NaN);
  }
  const text = isNumeric ? given.replace("−", "-").replace(/^\+/, "") : given;
  const number = NUMBER.test(text) ? Number(text.replaceAll(",", "")) : (field.read?.(text) ?? NaN);
  if (isNumeric && !Number.isFinite(number))
    throw new QueryError(`${name} takes ${field.takes ?? "a number"} or "none", not "${given}".`);
  const isOrdered = field.isMixed && !operator.match(/^!?=$/) && Number.isFinite(number);
  return (value) => {
    if (value === null) return NaN;
    if (isNumeric && field.format?.(value).replace(/^\+/, "") === text) return 0;
    if (typeof value === "number") return Math.sign(value - number);
    if (typeof value === "boolean") return String(value) === text.toLowerCase() ? 0 : NaN;
    // An integer too large for a double is still its digits.
    const own = asText(value);
    if (isSameText(own, text)) return 0;
    if (isOrdered) return NUMBER.test(own) ? Math.sign(Number(own) - number) : NaN;
    return own < text ? -1 : 1;
  };
}

function search({ source, value, isQuoted }, list) {
  const [, name, rest] = value.match(/^([^:~]+)[:~](.*)$/) ?? [];
  if (!isQuoted && name && fieldNamed(name, list))
    throw new QueryError(`For the field, write ${quoted(name)}=${rest}. For text, put ${source} in quotes.`);
  const pattern = new RegExp(["NFC", "NFD"].map((form) => loosely(value.normalize(form))).join("|"), "iu");
  const fields = list.columns.filter((column) => column.text);
  const has = (field, item) => valuesOf(field, item).some((text) => pattern.test(text ?? ""));
  return { source, holds: (item) => fields.some((field) => has(field, item)) };
}

/** A cell shows any run of white space as one space, and a keyboard may curl a quote. */
function loosely(text) {
  return text
    .replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&")
    .replace(/\s+/g, (_, at) => (at ? "\\s+" : "\\s"))
    .replace(/["“”]/g, '["“”]')
    .replace(/['‘’]/g, "['‘’]");
}

function unsearched({ items, noun, cutOff }, tests) {
  const mayHold = (item) => tests.every((test) => !test.field || test.holds(item));
  const missed = items.filter(
    (item) => item.is_cut && mayHold(item) && !tests.every((test) => test.holds(item)),
  );
  if (!missed.length) return [];
  return [
    `In ${counted(missed.length, `other ${noun}`)}, text past the first ${whole(cutOff)} characters was not searched.`,
  ];
}

function whyNothing({ items, columns, noun }, tests) {
  const { source, field } = tests.find((test) => !items.some(test.holds)) ?? {};
  if (!source) return `Nothing matches the filter. Each term holds for some ${noun}, but never all together.`;
  if (!field) {
    const names = columns.filter((column) => column.text).map((column) => column.name);
    return `Nothing matches the text ${source}. It was looked for in: ${names.join(", ")}.`;
  }
  const write = (value) => (typeof value === "number" && field.format?.(value)) || asText(value ?? "none");
  const values = [...new Set(items.flatMap((item) => valuesOf(field, item)).map(write))];
  const examples = values.slice(0, VALUES_IN_A_HINT).map((value) => value.replace(/(?<=^.{40}).+/su, "…"));
  const more = values.length > VALUES_IN_A_HINT ? ", …" : ".";
  return `Nothing matches ${source}. The values here are: ${examples.join(", ")}${more}`;
}
