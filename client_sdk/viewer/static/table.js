// A table to sort and filter. A column is `{ name, width, label?, text?, value?, show? }`.
// One with no width is only for the filter.

import { fill, h } from "./dom.js";
import { QueryError, compileQuery, sortedBy, valueOf, withTerms } from "./query.js";
import { link } from "./route.js";
import { counted, whole } from "./text.js";
import { VirtualList, clamp } from "./virtual.js";

export class Table {
  constructor(app, { noun, items, columns, href, example, order = "", empty }) {
    Object.assign(this, { app, noun, items, columns, href, empty, route: app.route });
    this.visible = columns.filter((column) => column.width);
    this.order = this.route.params.sort ?? order;
    this.input = h("input", {
      type: "search",
      value: this.route.params.filter,
      placeholder: `Filter, as in: ${example}`,
      "aria-label": "Filter",
      spellcheck: false,
      oninput: () => this.apply(),
      onkeydown: (event) => event.key === "Enter" && this.list.element.focus(),
    });
    this.count = h("span.count", { role: "status" });
    this.head = h("div.tr.head", { role: "row" });
    this.notice = h("p.empty");
    this.list = new VirtualList(30, (index) => this.line(index), { role: "rowgroup" });
    const widths = this.visible.map((column) => column.width).join(" ");
    this.grid = h(
      "div.table",
      { role: "table", "--columns": widths },
      this.head,
      this.notice,
      this.list.element,
    );
    this.element = h("section.listing", h("div.toolbar", this.input, this.count), this.grid);
  }

  get keys() {
    return [
      [["j", "ArrowDown"], "Next line", () => this.select(this.selected + 1)],
      [["k", "ArrowUp"], "Previous line", () => this.select(this.selected - 1)],
      [["PageDown"], "Down a page", () => this.select(this.selected + this.list.pageSize)],
      [["PageUp"], "Up a page", () => this.select(this.selected - this.list.pageSize)],
      [["Home"], "First line", () => this.select(0)],
      [["End"], "Last line", () => this.select(Infinity)],
      [["Enter"], "Open", () => this.shown.length && this.route.go(this.href(this.shown[this.selected]))],
      [["/"], "Filter", () => this.input.select()],
    ];
  }

  /** Coming back to a list lands on what was last opened from it. */
  mounted() {
    const opened = [...this.app.opened.values()];
    this.apply();
    this.select(
      this.app.trail.links.findLastIndex((href) => opened.includes(href)),
      true,
    );
    this.list.element.focus();
  }

  filter(name, replacement) {
    this.input.value = withTerms(this.input.value, name, replacement);
    this.apply();
  }

  sort({ name, text }) {
    const [first, second] = text ? [name, `-${name}`] : [`-${name}`, name];
    this.order = this.order === first ? second : first;
    this.route.update({ sort: this.order });
    this.apply();
    this.head.querySelector("[aria-sort] button").focus();
  }

  apply() {
    this.route.update({ filter: this.input.value });
    this.shown = sortedBy(this.matching(), this.order, this.columns);
    this.app.trail = { back: link(this.route.params), links: this.shown.map(this.href) };
    const total = counted(this.items.length, this.noun);
    fill(
      this.count,
      this.shown.length < this.items.length ? `${whole(this.shown.length)} of ${total}` : total,
    );
    fill(
      this.head,
      this.visible.map((column) => this.heading(column)),
    );
    this.notice.hidden = this.shown.length > 0;
    this.grid.ariaRowCount = this.shown.length + 1;
    this.list.reset(this.shown.length);
    this.select(0);
  }

  matching() {
    try {
      fill(this.notice, this.items.length ? "Nothing matches the filter." : this.empty);
      return this.items.filter(compileQuery(this.input.value, this.columns));
    } catch (error) {
      if (!(error instanceof QueryError)) throw error;
      fill(this.notice, error.message);
      return [];
    }
  }

  select(index, jump = false) {
    this.selected = clamp(index, 0, this.shown.length - 1);
    this.list.reveal(this.selected, jump);
    this.list.reset();
  }

  heading(column) {
    const sort =
      this.order === column.name ? "ascending" : this.order === `-${column.name}` ? "descending" : null;
    const button = h(
      "button",
      { onclick: () => this.sort(column), title: column.name },
      column.label ?? column.name,
    );
    return h(cellOf(column), { role: "columnheader", "aria-sort": sort }, button);
  }

  line(index) {
    const item = this.shown[index];
    const cells = this.visible.map((column) => {
      const show = column.show ?? (column.text ? String : whole);
      return h(cellOf(column), { role: "cell" }, show(valueOf(column, item), item));
    });
    const place = { role: "row", "aria-rowindex": index + 2, "aria-current": index === this.selected };
    return h("a.tr", { href: this.href(item), tabindex: -1, ...place }, cells);
  }
}

function cellOf(column) {
  return column.text ? "div.td" : "div.td.number";
}
