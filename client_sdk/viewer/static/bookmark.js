// Carries what the URL does not hold, such as scroll positions, from a live view to its refreshed self.
// Each function here reads the old view, and gives a function that puts the new one in the same state.

// No `dd`, since a value such as "turn 1 of main" can pass to another line when the main row changes.
const LANDMARKS = "h2, h3, header, dt, p, pre, .prose";

export function bookmarkTable(old) {
  const selected = old.shown[old.selected]?.session;
  const top = old.list.element.scrollTop;
  const keys = (table) => table.shown.map((item) => item.session);
  const scroll = bookmarkList(old.list, keys(old));
  const wasInSight = old.selected * old.list.lineHeight < old.list.element.clientHeight;
  return (table) => {
    // A filter that is still being typed may not be in the URL yet.
    if (table.input.value !== old.input.value) {
      table.input.value = old.input.value;
      table.typed();
    }
    const index = keys(table).indexOf(selected);
    table.select(index < 0 ? old.selected : index);
    scroll(table.list, keys(table));
    if (top === 0 && wasInSight) table.list.reveal(table.selected);
  };
}

/** `unfolded` is from `trackUnfolding`. */
export function bookmarkExplorer(old, unfolded) {
  const turnKeys = ({ tree }) => tree.nodes.map((node) => node.turn.id);
  // A conversation only grows, so a position names the same token in whichever row now has it.
  const lineKeys = ({ tokens }) => tokens.lines.map(({ start, end }) => `${start}-${end}`);
  const panes = ({ element }) => [...element.querySelectorAll(".messages, aside")];
  const lanesTop = old.timeline.lanes?.scrollTop;
  const scrollTree = bookmarkList(old.tree.list, turnKeys(old));
  const scrollTokens = bookmarkList(old.tokens.list, lineKeys(old));
  const scrollPanes = panes(old).map(bookmarkPane);
  const pageTop = old.element.parentElement.scrollTop;
  const folds = new Set(unfolded.filter(({ parent }) => parent.isConnected).map(({ key }) => key));
  return (explorer) => {
    explorer.element.parentElement.scrollTop = pageTop;
    explorer.finder.input.value = old.finder.input.value;
    if (explorer.turn?.id !== old.turn?.id) return;
    explorer.finder.recount();
    if (old.tokens.found?.row === old.row) explorer.tokens.mark(explorer.row, old.tokens.found);
    if (old.surprises.isAt(old.row, old.cursor)) explorer.surprises.resume(explorer.row, explorer.cursor);
    unfold(explorer.element, folds);
    explorer.timeline.lanes?.scrollTo({ top: lanesTop });
    scrollTree(explorer.tree.list, turnKeys(explorer));
    scrollTokens(explorer.tokens.list, lineKeys(explorer));
    panes(explorer).forEach((pane, index) => scrollPanes[index](pane));
  };
}

/** Keeps the top line where it is, or the next that is still there. A list at its top stays at its top. */
function bookmarkList({ element: { scrollTop }, lineHeight }, oldKeys) {
  return (list, keys) => {
    const places = new Map(keys.map((key, index) => [key, index]));
    const isOnce = (key, index) => key !== oldKeys[index - 1] && key !== oldKeys[index + 1];
    const first = Math.floor(scrollTop / lineHeight);
    const anchor = oldKeys.findIndex((key, index) => index >= first && places.has(key) && isOnce(key, index));
    const shift = scrollTop > 0 && anchor >= 0 ? places.get(oldKeys[anchor]) - anchor : 0;
    list.element.scrollTop = scrollTop + shift * lineHeight;
    list.draw();
  };
}

/** The same for a pane of text, in which the anchor is the text nearest to its top. */
function bookmarkPane(old) {
  const { scrollTop } = old;
  const before = [...landmarks(old)].sort(
    ([, a], [, b]) => Math.abs(a - scrollTop) - Math.abs(b - scrollTop),
  );
  return (pane) => {
    const after = landmarks(pane);
    const [text, top] = before.find(([text]) => after.has(text)) ?? [];
    pane.scrollTop = scrollTop > 0 && text ? scrollTop + after.get(text) - top : scrollTop;
  };
}

/** By each text that the pane has just once, how far down it is. */
function landmarks(pane) {
  const origin = pane.getBoundingClientRect().top - pane.scrollTop;
  const byText = Map.groupBy(pane.querySelectorAll(LANDMARKS), (element) => element.textContent);
  const once = [...byText].filter(([, elements]) => elements.length === 1);
  return new Map(once.map(([text, [element]]) => [text, element.getBoundingClientRect().top - origin]));
}

/** A list that grows by each "more" button that is pressed within `element`. */
export function trackUnfolding(element) {
  const unfolded = [];
  const note = ({ target }) =>
    target.matches("button.more") && unfolded.push({ key: foldKey(target), parent: target.parentElement });
  element.addEventListener("click", note, { capture: true });
  return unfolded;
}

function foldKey(button) {
  const neighbour = button.previousSibling ?? button.nextSibling;
  const owner =
    button.closest("[data-message]")?.dataset.message ?? button.closest("dd")?.previousSibling.textContent;
  return `${owner} ${button.textContent} ${neighbour?.textContent.slice(-200)}`;
}

function unfold(element, keys) {
  const next = () => [...element.querySelectorAll("button.more")].find((button) => keys.has(foldKey(button)));
  for (let button = next(); button; button = next()) button.click();
}
