"""Walks a reply through its format's sections, in time linear in its length however it is cut."""

from collections.abc import Callable
from typing import Literal

from gateway_service.codec.replies.cursor import SPACE, Cursor
from gateway_service.codec.replies.formats import Format, Place, Section
from gateway_service.codec.strings import Markers
from gateway_service.codec.tokens.symbols import SYMBOL, Symbols
from gateway_service.core.conversation import Delta

Field = Literal["reasoning", "content"]


class TextCollector:
    """Collects a reply's reasoning and text, without the whitespace that only sets markers apart."""

    def __init__(self, lead: str = "", trail: str = "") -> None:
        """`lead` and `trail` are the whitespace that the template itself puts around a reply's text."""
        self._lead = lead
        self._trail = trail
        self._parts: dict[Field, list[str]] = {"reasoning": [], "content": []}
        self._begun: set[Field] = set()
        self._ended: set[Field] = set()
        self._space: list[str] = []
        self._after_marker = False
        self._deltas: list[Delta] = []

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
            words = words.lstrip("\n") if self._after_marker else words.removeprefix(self._lead)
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
        if space and ("content" in self._begun or not self._after_marker):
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


class Exits(Markers):
    def __init__(self, section: Section, symbols: Symbols) -> None:
        self.places = {symbols.encode(marker): place for marker, place in section.exits.items()}
        self.otherwise = section.otherwise
        super().__init__(self.places)


class Grammar:
    """A format in the symbols of one tokenizer."""

    def __init__(self, format: Format, symbols: Symbols) -> None:
        self.format = format
        self.symbols = symbols
        sections = {**format.sections, "raw": Section({})}
        self.exits = {place: Exits(section, symbols) for place, section in sections.items()}


class Scanner:
    """From the first call on, text is held to the end: only then is it known whether a call is whole.

    `read_calls` takes the calls at a cursor. Where it refuses, the rest of the reply is raw text, since
    what looks like a later call may lie inside the broken one's arguments.
    """

    def __init__(
        self, grammar: Grammar, collector: TextCollector, read_calls: Callable[[Cursor], bool] | None
    ) -> None:
        self.place: Place = "start"
        self._grammar = grammar
        self._collector = collector
        self._read_calls = read_calls
        self._undecided = ""
        self._held: list[str] = []
        self._given = 0

    @property
    def in_call(self) -> bool:
        return any(self._held)

    def feed(self, text: str) -> None:
        if self.place == "call":
            self._held.append(text)
        else:
            self._scan(self._undecided + text, final=False)

    def pass_prefill(self) -> None:
        """All that was fed so far is the agent's own text, and is not given back."""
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

    def _scan(self, text: str, *, final: bool) -> None:
        at, self._undecided = 0, ""
        while at < len(text):
            if self.place != "call":
                at = self._cross(text, at, final)
            elif self._read_calls is None:
                self.place = "raw"
            elif final:
                at = self._call(text, at, self._read_calls)
            else:
                self._held.append(text[at:])
                return

    def _cross(self, text: str, at: int, final: bool) -> int:
        """Goes through the current section, and returns how far it got."""
        exits = self._grammar.exits[self.place]
        end = len(text) if final else exits.undecided(text, at)
        if exits.otherwise:
            space = SPACE.match(text, at)
            assert space
            marker = exits.pattern.match(text, space.end())
            if not marker and space.end() < end:
                self.place = exits.otherwise
                return at
        else:
            marker = exits.pattern.search(text, at)
        if marker is None or marker.start() >= end:
            self._write(text[at:end])
            self._undecided = text[end:]
            return len(text)
        self._write(text[at : marker.start()])
        self.place = exits.places[marker[0]]
        if self.place == "call":
            return marker.start()
        self._collector.pass_marker()
        return marker.end()

    def _call(self, text: str, at: int, read_calls: Callable[[Cursor], bool]) -> int:
        cursor = Cursor(text, at, self._grammar.symbols.literal)
        if read_calls(cursor):
            self.place = self._grammar.format.after_call
            return cursor.at
        self.place = "raw"
        return max(at, self._given)

    def _write(self, text: str) -> None:
        if not text.isascii():
            text = self._grammar.symbols.spell(text) if self.place == "raw" else SYMBOL.sub("", text)
        self._collector.write("reasoning" if self.place == "reasoning" else "content", text)
