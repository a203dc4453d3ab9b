// The filter box: `status=ok reward>0.5 some words`. Every term must hold.

const COMPARISON = /^([A-Za-z][\w./-]*)(<=|>=|!=|<|>|=)(.*)$/;
const OPERATORS = {
  "=": (a, b) => a === b,
  "!=": (a, b) => a !== b,
  "<": (a, b) => a !== null && a < b,
  "<=": (a, b) => a !== null && a <= b,
  ">": (a, b) => a !== null && a > b,
  ">=": (a, b) => a !== null && a >= b,
};

export class QueryError extends Error {}

function terms(query) {
  return query.match(/"[^"]*"?|\S+/g) ?? [];
}

export function compileQuery(query, columns) {
  const tests = terms(query).map((term) => {
    const comparison = term.match(COMPARISON);
    return comparison ? compare(columns, ...comparison.slice(1)) : contains(columns, term);
  });
  return (item) => tests.every((test) => test(item));
}

/** `query`, with `replacement` in place of its terms on the field `name`. */
export function withTerms(query, name, replacement) {
  return [...terms(query).filter((term) => term.match(COMPARISON)?.[1] !== name), replacement]
    .join(" ")
    .trim();
}

export function valueOf(column, item) {
  return (column.value ? column.value(item) : item[column.name]) ?? null;
}

function compare(columns, name, operator, text) {
  const column = columns.find((column) => column.name === name);
  if (!column) {
    const names = columns.map((column) => column.name).join(", ");
    throw new QueryError(`No field "${name}". Use ${names}; or put text in quotes.`);
  }
  if (!text) return () => true;
  const wanted = column.text ? text : text === "none" ? null : Number(text);
  if (Number.isNaN(wanted)) throw new QueryError(`${name} takes a number or "none", not "${text}".`);
  return (item) => OPERATORS[operator](valueOf(column, item), wanted);
}

function contains(columns, term) {
  const word = term.replace(/^"|"$/g, "").toLowerCase();
  const searched = columns.filter((column) => column.text);
  return (item) => searched.some((column) => valueOf(column, item).toLowerCase().includes(word));
}

/** `order` is a column's name, after a minus for descending. Missing values come last either way. */
export function sortedBy(items, order, columns) {
  const column = columns.find((column) => column.name === order.replace(/^-/, ""));
  if (!column) return items;
  const direction = order.startsWith("-") ? -1 : 1;
  return items
    .map((item) => [valueOf(column, item), item])
    .sort(([a], [b]) => (a === null) - (b === null) || direction * ((a > b) - (a < b)))
    .map(([, item]) => item);
}
