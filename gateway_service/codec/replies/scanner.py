"""Walks a reply through its format's sections, in time linear in its length however it is cut."""

from collections.abc import Sequence
from typing import Literal, Protocol

from gateway_service.codec.replies.cursor import Call, Cursor
from gateway_service.codec.replies.formats import Place
from gateway_service.codec.replies.grammar import Grammar
from gateway_service.codec.tokens.symbols import SYMBOL
from gateway_service.core.conversation import Delta

Field = Literal["reasoning", "content"]
# Each may be read to the reply's end, so there must be a limit.
MOST_BROKEN_DRAFTS = 16


class CallCollector(Protocol):
    def read(self, cursor: Cursor) -> list[Call]:
        """The calls at the cursor. None if they are malformed."""

    def accept(self, calls: list[Call]) -> bool:
        """Keeps all of the calls, or none."""


class TextCollector:
    """Collects a reply's reasoning and text, without the whitespace that only sets markers apart."""

    def __init__(self, leads: Sequence[str] = (), trail: str = "") -> None:
        """`leads` and `trail` are whitespace that the template itself puts around a reply's text."""
        self._leads = leads
        self._trail = trail
        self._parts: dict[Field, list[str]] = {"reasoning": [], "content": []}
        self._begun: set[Field] = set()
        self._ended: set[Field] = set()
        self._space: list[str] = []
        self._after_marker = False
        self._deltas: list[Delta] = []

    @property
    def has_content(self) -> bool:
        return "content" in self._begun

    def write(self, field: Field, text: str) -> None:
        words = text.rstrip()
        if not words:
            self._space.append(text)
            return
        space = text[len(words) :]
        if self._space:
            words = "".join(self._space) + words
        self._space = [space] if space else []
        if field not in self._begun:
            self._begun.add(field)
            if self._after_marker:
                words = words.lstrip("\n")
            if field == "content":
                words = words.removeprefix(next(filter(words.startswith, self._leads), ""))
        elif field in self._ended:
            # The reply has another message of the same kind.
            self._ended.remove(field)
            words = "\n\n" + words.lstrip("\n")
        self._add(field, words)

    def pass_marker(self) -> None:
        self._space = []
        self._after_marker = True
        self._ended = set(self._begun)

    def close(self) -> None:
        """Whitespace at the very end of a text is part of it."""
        space = "".join(self._space).removesuffix(self._trail)
        if space and (self.has_content or not self._after_marker):
            self._add("content", space)

    def forget(self) -> None:
        self._parts = {"reasoning": [], "content": []}
        self._space = []
        self._deltas = []

    def take_deltas(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return deltas

    def text(self, field: Field) -> str:
        return "".join(self._parts[field])

    def _add(self, field: Field, text: str) -> None:
        self._parts[field].append(text)
        self._deltas.append(Delta(field, text))


class Scanner:
    """From the first call on, text is held to the end: only then is it known whether a call is whole.

    Where a call is refused, the rest of the reply is raw text, since what looks like a later call may lie
    inside the broken one's arguments. `calls` is None where the request allows none.
    """

    def __init__(self, grammar: Grammar, collector: TextCollector, calls: CallCollector | None) -> None:
        self.place: Place = "start"
        self._grammar = grammar
        self._collector = collector
        self._calls = calls
        self._draft: list[str] = []
        self._undecided = ""
        self._held: list[str] = []
        self._given = 0

    @property
    def in_call(self) -> bool:
        return any(self._held)

    @property
    def in_reasoning(self) -> bool:
        return self.place in ("reasoning", "draft")

    def feed(self, text: str) -> None:
        if self.place == "call":
            self._held.append(text)
        else:
            self._scan(self._undecided + text, final=False)

    def pass_prefill(self) -> None:
        """All that was fed so far is the agent's own text, and is not given back."""
        if self.place == "draft":
            self._end_draft()
        if self._undecided:
            self.place = "reasoning" if self.place == "reasoning" else "content"
            self._collector.write("content", self._undecided)
        self._undecided = ""
        self._given = sum(map(len, self._held))
        self._collector.forget()

    def finish(self, *, cut: bool) -> None:
        in_header = self.place != "call" and self._grammar.exits[self.place].otherwise == "call"
        if not (cut and in_header):
            self._scan("".join(self._held) + self._undecided, final=True)
        if self.place == "draft":
            if self._calls and not cut:
                self._take_last_drafts(self._calls)
            self._end_draft()

    def _scan(self, text: str, *, final: bool) -> None:
        at, self._undecided = 0, ""
        while at < len(text):
            if self.place != "call":
                at = self._cross(text, at, final)
            elif self._calls is None:
                self.place = "raw"
            elif final:
                at = self._call(text, at, self._calls)
            else:
                self._held.append(text[at:])
                return

    def _cross(self, text: str, at: int, final: bool) -> int:
        """Goes through the current section, and returns how far it got."""
        end, after, place = self._grammar.exits[self.place].step(text, at, final)
        self._write(text[at:end])
        if place is None:
            self._undecided = text[end:]
            return len(text)
        if self.place == "draft":
            self._end_draft()
        self.place = place
        if after > end:
            self._collector.pass_marker()
        return after

    def _call(self, text: str, at: int, calls: CallCollector) -> int:
        cursor = Cursor(text, at, self._grammar.symbols.literal)
        format, openers = self._grammar.format, self._grammar.exits["content"].pattern
        read = calls.read(cursor)
        if read and format.is_unmarked and self._is_amid_text(cursor):
            self.place = "content"
            self._write(text[max(at, self._given) : cursor.at])
            return max(cursor.at, self._given)
        if calls.accept(read):
            self.place = format.after_call
            return cursor.at
        self.place = "content" if format.guess and not openers.match(text, at) else "raw"
        return max(at, self._given)

    def _is_amid_text(self, cursor: Cursor) -> bool:
        """Whether text came before what was just read, and more follows it, as in `x = [run()] * 2`."""
        exits = self._grammar.exits["content"].pattern
        return self._collector.has_content and not (cursor.is_done() or cursor.sees_match(exits))

    def _take_last_drafts(self, calls: CallCollector) -> None:
        """The model never closed its reasoning, so the calls that it ended on are meant."""
        text, openers = "".join(self._draft), self._grammar.exits["reasoning"].pattern
        run: list[Call] = []
        start = at = broken = 0
        while (opener := openers.search(text, at)) and broken < MOST_BROKEN_DRAFTS:
            if not run or text[at : opener.start()].strip():
                run, start = [], opener.start()
            cursor = Cursor(text, opener.start(), self._grammar.symbols.literal)
            if read := calls.read(cursor):
                run += read
            elif any(name in text[opener.start() : cursor.at] for name in cursor.tools.by_name):
                # It was a call and no mere mention, so a later one may lie inside its arguments.
                return
            else:
                run, broken = [], broken + 1
            at = max(cursor.at, opener.end())
        if not text[at:].strip() and calls.accept(run):
            self._draft = [text[:start]]

    def _end_draft(self) -> None:
        self.place = "reasoning"
        self._write("".join(self._draft))
        self._draft = []

    def _write(self, text: str) -> None:
        if self.place == "draft" and self._calls:
            self._draft.append(text)
            return
        if not text.isascii():
            text = self._grammar.symbols.spell(text) if self.place == "raw" else SYMBOL.sub("", text)
        self._collector.write("reasoning" if self.place in ("reasoning", "draft") else "content", text)
