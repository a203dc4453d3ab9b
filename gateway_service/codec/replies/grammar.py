"""A format in the symbols of one tokenizer."""

from typing import NamedTuple

from gateway_service.codec.replies.cursor import SPACE
from gateway_service.codec.replies.formats import Format, Place, Section
from gateway_service.codec.strings import Markers
from gateway_service.codec.tokens.symbols import Symbols


class Step(NamedTuple):
    end: int
    """Where the section's own text ends."""
    next: int
    """Where the next section's starts. A marker lies between."""
    place: Place | None
    """None while the section goes on. What follows `end` may then yet become a marker."""


class Exits(Markers):
    def __init__(self, section: Section, symbols: Symbols) -> None:
        self.places = {symbols.encode(marker): place for marker, place in section.exits.items()}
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
    def __init__(self, format: Format, symbols: Symbols) -> None:
        self.format = format
        self.symbols = symbols
        sections = {**format.sections, "raw": Section({})}
        self.exits = {place: Exits(section, symbols) for place, section in sections.items()}
