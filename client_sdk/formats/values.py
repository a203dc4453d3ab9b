"""Users' values on their way out: to a file, to a terminal or to another program.

A record must survive any odd value, so `to_jsonable` replaces it. In a sample that is sent to an agent, a
changed value would change a reward, so `exact_sample` refuses it.
"""

import math
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import PurePath
from typing import Any
from urllib.parse import urlsplit

import numpy as np

MAX_DEPTH = 64
MAX_SHOWN_BYTES = 48

# Booleans, numbers, text and objects. `tolist` would turn a date into a bare number.
JSON_DTYPES = "biufUO"


def to_jsonable(value: Any, parents: tuple[int, ...] = ()) -> Any:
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
        return to_jsonable(_describe(value))
    if id(value) in parents or len(parents) >= MAX_DEPTH:
        return "..."
    parents = (*parents, id(value))
    if isinstance(value, Mapping):
        return {to_jsonable(str(key)): to_jsonable(item, parents) for key, item in value.items()}
    return [to_jsonable(item, parents) for item in value]


def http_url(url: str, name: str, usual_port: int = 8000) -> str:
    with suppress(ValueError):
        parts = urlsplit(url)
        host, _ = parts.hostname, parts.port  # Reading the port checks it.
        if parts.scheme in ("http", "https") and host and " " not in host and not url.endswith(" "):
            return url
    raise ValueError(f"{name} must look like http://127.0.0.1:{usual_port}, not {url!r}")


def printable(text: str) -> str:
    """Spells out all control characters but the newline, so that text cannot drive a terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _describe(value: object) -> str:
    if isinstance(value, bytes) and len(value) > MAX_SHOWN_BYTES:
        # A run that resumes knows its tasks by this, and two images may start and end alike.
        return f"<{len(value)} bytes, SHA-256 {sha256(value).hexdigest()}>"
    shortener = reprlib.Repr()
    shortener.maxother = 200
    return shortener.repr(value)


def exact_sample(sample: Mapping[str, Any]) -> dict[str, Any]:
    """The sample as JSON values. Tuples and arrays become lists, and paths text; anything else raises."""
    return {key: _exact(value, (key,)) for key, value in sample.items()}


def _exact(value: Any, keys: tuple[str | int, ...]) -> Any:
    if len(keys) > MAX_DEPTH:
        raise _refusal(keys[:1], f"holds itself, or is nested over {MAX_DEPTH} deep")
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in JSON_DTYPES:
        value = value.tolist()
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise _refusal(keys, "has a key that is not text")
        return {_scalar(key, keys): _exact(item, (*keys, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_exact(item, (*keys, index)) for index, item in enumerate(value)]
    if isinstance(value, PurePath):
        value = str(value)
    return _scalar(value, keys)


def _scalar(value: object, keys: tuple[str | int, ...]) -> object:
    if not isinstance(value, str | int | float | None):
        raise _refusal(keys, f"is of type {type(value).__name__}")
    if isinstance(value, float) and not math.isfinite(value):
        raise _refusal(keys, f"is {value}")
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise _refusal(keys, "holds half of a surrogate pair") from None
    return value


def _refusal(keys: tuple[str | int, ...], cause: str) -> ValueError:
    place = "".join(f"[{key!r:.80}]" for key in keys)
    return ValueError(f"sample{place} {cause}, so it cannot be sent as JSON. Convert it, or leave it out.")
