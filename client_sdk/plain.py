"""Makes users' values safe to store and to print, so that one odd value never loses a record."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

MAX_DEPTH = 64


def plain(value: Any, parents: tuple[int, ...] = ()) -> Any:
    """Arrays become lists, NaN and infinity null, and what JSON has no form for a short `repr`."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if not isinstance(value, Mapping | list | tuple | set | frozenset):
        return plain(_describe(value))
    if id(value) in parents or len(parents) >= MAX_DEPTH:
        return "..."
    parents = (*parents, id(value))
    if isinstance(value, Mapping):
        return {plain(str(key)): plain(item, parents) for key, item in value.items()}
    return [plain(item, parents) for item in value]


def printable(text: str) -> str:
    """Spells out all control characters but the newline, so that text cannot drive a terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _describe(value: object) -> str:
    shortener = reprlib.Repr()
    shortener.maxother = 200
    return shortener.repr(value)
