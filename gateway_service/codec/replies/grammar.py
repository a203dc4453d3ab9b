"""A format in the symbols of one tokenizer."""

from functools import lru_cache
from typing import NamedTuple

from gateway_service.codec.replies.cursor import SPACE
from gateway_service.codec.replies.formats import Format, Place, Section
from gateway_service.codec.strings import Markers
from gateway_service.codec.tokens.symbols import Symbols
from gateway_service.core.conversation import Tools

# Enough to tell a call from text, whatever the length of a tool's name.
LONGEST_MARKER = 200


class Step(NamedTuple):
    end: int
    """Where the section's own text ends."""
    next: int
    """Where the next section's starts. A marker lies between."""
    place: Place | None
    """None while the section goes on. What follows `end` may then yet become a marker."""


class Exits(Markers):
    def __init__(self, section: Section, symbols: Symbols, names: tuple[str, ...]) -> None:
        self.places: dict[str, Place] = {}
        for marker, place in section.exits.items():
            if "$name" in marker:
                marker = symbols.encode(marker)
                self.places |= {marker.replace("$name", name)[:LONGEST_MARKER]: place for name in names}
            else:
                self.places[symbols.encode(marker)] = place
        self.otherwise = section.otherwise
        super().__init__(self.places)

    def step(self, text: str, at: int, final: bool) -> Step:
        end = len(text) if final else self.undecided(text, at)
        if self.otherwise:
            space = SPACE.match(text, at)
            assert space
            marker = self.pattern.match(text, space.end())
            if not marker and space.end() < end:
                return Step(space.end(), space.end(), self.otherwise)
        else:
            marker = self.pattern.search(text, at)
        if marker is None or marker.start() >= end:
            return Step(end, end, None)
        place = self.places[marker[0]]
        return Step(marker.start(), marker.start() if place in ("call", "draft") else marker.end(), place)


class Grammar:
    def __init__(self, format: Format, symbols: Symbols, names: tuple[str, ...] = ()) -> None:
        self.format = format
        self.symbols = symbols
        sections = {**format.sections, "raw": Section({})}
        self.exits = {place: Exits(section, symbols, names) for place, section in sections.items()}
        self._needs_names = any("$name" in marker for marker in format.sections["content"].exits)
        self._named = lru_cache(maxsize=16)(lambda names: Grammar(format, symbols, names))

    def for_tools(self, tools: Tools) -> "Grammar":
        return self._named(tuple(tools.by_name)) if self._needs_names else self
