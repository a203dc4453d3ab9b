// A table to sort and filter. `data` is a list as query.js takes it, with `{ key, example, empty }`.
// `key` names the field that identifies a line, which is also the parameter that opens it.

import { cell, cellContent, fittingColumns, tracksOf } from "./columns.js";
import { fill, h } from "./dom.js";
import { arrange, toggled } from "./query.js";
import { counted, whole } from "./text.js";
import { VirtualList, clamp } from "./virtual.js";

// Most terms match nothing until they are typed to the end.
const TYPING_PAUSE_MS = 700;

export class Table {
  constructor({ route, trail }, data) {
    Object.assign(this, { route, trail, data, items: data.items, order: route.params.sort ?? data.order });
    this.input = h("input", {
      type: "search",
      value: route.params.filter,
      placeholder: `Filter, as in: ${data.example}`,
      "aria-label": "Filter",
      spellcheck: false,
      autocapitalize: "off",
      oninput: () => this.typed(),
      onkeydown: (event) => this.leaveInput(event),
    });
    this.menu = h("select", { "aria-label": "Sort by", onchange: () => this.sortByMenu() });
    this.count = h("span.count", { role: "status" });
    this.notes = h("p.note.filter-notes", { "aria-live": "polite" });
    this.head = h("div.tr.head", { role: "row" });
    this.notice = h("p.empty");
    this.list = new VirtualList(30, (index) => this.line(index), { role: "rowgroup" });
    this.grid = h("div.table", { role: "table" }, this.head, this.notice, this.list.element);
    const toolbar = h("div.toolbar", this.input, this.count, this.notes, this.menu);
    this.element = h("section.listing", toolbar, this.grid);
  }

  get keys() {
    const move = (index) => () => this.select(index);
    const line = this.shown[this.selected];
    return [
      [["j", "ArrowDown"], "Next line", move(this.selected + 1)],
      [["k", "ArrowUp"], "Previous line", move(this.selected - 1)],
      [["PageDown"], "Down a page", move(this.selected + this.list.pageSize)],
      [["PageUp"], "Up a page", move(this.selected - this.list.pageSize)],
      [["Home"], "First line", move(0)],
      [["End"], "Last line", move(Infinity)],
      [["Enter"], "Open", () => line && this.open(line)],
      [["/"], "Filter", () => this.input.select()],
      [["Escape"], "Clear the filter", () => this.clear()],
    ];
  }

  view(title, ...above) {
    const table = this;
    return {
      title,
      content: [above, this.element],
      mounted: () => this.mounted(),
      get keys() {
        return table.keys;
      },
    };
  }

  /** Coming back to a list lands on the line that `at` names. */
  mounted() {
    const { at } = this.route.params;
    const top = this.trail.scrolls.get(this.trail.listLink);
    this.apply();
    this.list.element.scrollTop = top ?? 0;
    this.select(this.indexOf(at), true);
    new ResizeObserver(() => this.grid.isConnected && this.fit()).observe(this.grid);
  }

  keepPlace(item) {
    this.trail.scrolls.set(this.trail.listLink, this.list.element.scrollTop);
    this.route.update({ at: this.keyOf(item) });
    this.route.flush();
  }

  keyOf(item) {
    return item && String(item[this.data.key]);
  }

  indexOf(key) {
    return this.shown.findIndex((item) => this.keyOf(item) === key);
  }

  open(item) {
    this.keepPlace(item);
    this.route.go(this.trail.into(this.data.key, this.keyOf(item)));
  }

  typed() {
    const result = this.arranged();
    clearTimeout(this.timer);
    if (result.shown.length) this.apply(result);
    else this.timer = setTimeout(() => this.grid.isConnected && this.apply(result), TYPING_PAUSE_MS);
  }

  leaveInput(event) {
    if (event.isComposing || !["Enter", "ArrowDown", "Escape"].includes(event.key)) return;
    event.preventDefault();
    if (event.key === "Escape") return this.clear();
    if (this.input.value !== (this.route.params.filter ?? "")) this.apply();
    this.select(this.selected);
  }

  clear() {
    const key = this.keyOf(this.shown[this.selected]);
    this.input.value = "";
    this.apply();
    this.select(this.indexOf(key), true);
  }

  /** Puts `terms` in place of those on the field `name`, or takes them out if they are there. */
  toggle(name, terms) {
    this.input.value = toggled(this.input.value, name, terms);
    this.apply();
    this.select(0);
  }

  sort({ name, text }) {
    const [first, second] = text ? [name, `-${name}`] : [`-${name}`, name];
    this.order = this.order === first ? second : first;
    this.route.update({ sort: this.order });
    this.apply();
    this.select(0);
  }

  sortByMenu() {
    this.sort(this.sortable[this.menu.selectedIndex - 1]);
  }

  arranged() {
    return arrange(this.data, { filter: this.input.value, sort: this.order });
  }

  apply({ shown, fields, notes, problem } = this.arranged()) {
    const { items, columns, noun, empty } = this.data;
    clearTimeout(this.timer);
    Object.assign(this, { shown, fields, selected: 0 });
    this.route.update({ filter: this.input.value, at: null });
    const total = counted(items.length, noun);
    fill(this.count, shown.length < items.length ? `${whole(shown.length)} of ${total}` : total);
    fill(this.notes, notes.join(" "));
    fill(this.notice, items.length ? problem : empty);
    this.notice.hidden = shown.length > 0;
    this.sortable = [...columns, ...fields.filter((field) => field.isMixed)];
    const options = this.sortable.map((field) => h("option", field.name));
    fill(this.menu, h("option", { disabled: "", selected: "" }, "Sort by"), options);
    this.grid.ariaRowCount = shown.length + 1;
    this.list.element.scrollTop = 0;
    this.fit();
  }

  fit() {
    this.visible = fittingColumns(this.data, this.fields, this.grid.clientWidth);
    this.grid.style.setProperty("--columns", tracksOf(this.visible));
    fill(
      this.head,
      this.visible.map((column) => this.heading(column)),
    );
    this.list.reset(this.shown.length);
  }

  /** The list takes the focus, so that Enter opens the line and does not press some button again. */
  select(index, jump = false) {
    this.selected = clamp(index, 0, this.shown.length - 1);
    this.route.update({ at: this.selected ? this.keyOf(this.shown[this.selected]) : null });
    this.list.reveal(this.selected, jump);
    this.list.reset();
    this.list.element.focus();
  }

  heading(column) {
    const sort =
      this.order === column.name ? "ascending" : this.order === `-${column.name}` ? "descending" : null;
    const button = h(
      "button",
      { onclick: () => this.sort(column), title: column.name },
      column.label ?? column.name,
    );
    return cell(column, { role: "columnheader", "aria-sort": sort }, button);
  }

  line(index) {
    const item = this.shown[index];
    const cells = this.visible.map((column) => cell(column, { role: "cell" }, cellContent(column, item)));
    const place = { role: "row", "aria-rowindex": index + 2, "aria-current": index === this.selected };
    const href = this.trail.into(this.data.key, this.keyOf(item));
    return h("a.tr", { href, onclick: () => this.keepPlace(item), tabindex: -1, ...place }, cells);
  }
}
