"""A syntax's patterns, as regular expressions that let whitespace vary."""

import re
from functools import lru_cache

from gateway_service.codec.template.syntax import SLOT

NAME = re.compile("[^\\s<>\"'(){}\\[\\]=,\ud800-\udfff]+")
TAG = re.compile("<[^<>\n]+>|\\[/?[A-Z_]+\\]|[\ud800-\udbff][\udc00-\udfff]")
# The pieces in which two texts are compared, so that no marker is cut in two.
UNIT = re.compile(rf"{TAG.pattern}|{SLOT.pattern}|\w+|\s+|.", re.DOTALL)
_WORD = re.compile("<[^<>\\s]+>|\\[/?[A-Z_]+\\]|[\ud800-\udbff][\udc00-\udfff]|</?\\w+|\\w+|\\S")
# Bounded, since a search may try one at many places.
_SLOT_TEXT = NAME.pattern.removesuffix("+") + "{1,256}"
_KEY_TEXT = "(?!/)[^<>\n\ud800-\udfff]{1,256}"


def units(text: str) -> list[str]:
    return [unit[0] for unit in UNIT.finditer(text)]


def shared_units(one: str, other: str, *, at_end: bool = False) -> str:
    """The whole units with which both texts start, or end."""
    step = -1 if at_end else 1
    ours, theirs = units(one)[::step], units(other)[::step]
    pairs = enumerate(zip(ours, theirs, strict=False))
    size = next((index for index, (a, b) in pairs if a != b), len(theirs))
    return "".join(ours[:size][::step])


def loose(pattern: str, *, capture: bool = False) -> str:
    """Matches from the pattern's first word to its last. With `capture`, each slot is a group."""
    parts = SLOT.split(pattern)
    pieces: list[str] = []
    for index, part in enumerate(parts):
        if index % 2 == 0:
            pieces += map(re.escape, _WORD.findall(part))
            continue
        is_closed = bool(parts[index + 1].strip())
        is_tagged_key = part == "key" and is_closed and "<" in parts[index - 1]
        text = (_KEY_TEXT if is_tagged_key else _SLOT_TEXT) + ("?" if is_closed else "+")
        pieces.append(f"({text})" if capture else text)
    return r"\s*+".join(pieces)


class Pattern:
    def __init__(self, pattern: str) -> None:
        self.regex = re.compile(loose(pattern, capture=True))
        self.is_empty = not pattern.strip()
        self._slots = SLOT.findall(pattern)

    def slots(self, match: re.Match[str]) -> dict[str, str]:
        found: dict[str, str] = {}
        for slot, text in zip(self._slots, match.groups(), strict=True):
            if found.setdefault(slot, text.strip()) != text.strip():
                raise ValueError(f"two values for the {slot}")
        return found


@lru_cache(maxsize=1024)
def compiled(pattern: str) -> Pattern:
    return Pattern(pattern)
