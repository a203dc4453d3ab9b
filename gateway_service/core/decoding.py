"""JSON from a caller, as a typed value or an error that names the field."""

import re
from collections.abc import Callable
from functools import cache
from itertools import islice
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import Raw

from gateway_service.errors import InvalidRequest

T = TypeVar("T")

MAX_DEPTH = 64
MAX_VALUES = 500_000

_CONTAINERS = (dict, list, tuple)
_decoder: Callable[[Any], msgspec.json.Decoder[Any]] = cache(msgspec.json.Decoder)
_LOCATION = re.compile(r"(.*?)(?: - at (?:`key` in )?`\$(.*)`)?", re.DOTALL)
_NAMED_FIELD = re.compile(r"(?:missing required|unknown) field `(.*)`", re.DOTALL)


def decode(data: bytes | Raw, shape: type[T], path: str = "") -> T:
    """`path` says where in the body `data` lies."""
    limit_values(data, path)
    try:
        value: T = _decoder(shape).decode(data)
    except msgspec.ValidationError as error:
        raise _located(error, path) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _unreadable(bytes(data), error, path) from None
    except RecursionError:
        raise _too_deep(_path_to(bytes(data), len(data), path)) from None
    return value


def convert(value: object, shape: type[T], path: str = "", *, strict: bool = True) -> T:
    try:
        return msgspec.convert(value, shape, str_keys=True, strict=strict)
    except msgspec.ValidationError as error:
        raise _located(error, path) from None


def limit_depth(value: object, path: str) -> None:
    """For the parts of a request that may hold any JSON: templates and encoders recurse over them."""
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        level = [
            part
            for item in level
            for part in (item.values() if isinstance(item, dict) else item)
            if isinstance(part, _CONTAINERS)
        ]
        if not level:
            return
    raise _too_deep(path)


def limit_values(data: bytes | Raw, path: str) -> None:
    """A decoder builds millions of tiny values without a pause, and every other request would wait."""
    if len(data) < 2 * MAX_VALUES or np.count_nonzero(_value_marks(data)) <= MAX_VALUES:
        return
    unescaped = bytes(data).replace(b"\\\\", b"").replace(b'\\"', b"")
    in_string = np.logical_xor.accumulate(np.frombuffer(unescaped, np.uint8) == ord('"'))
    if np.count_nonzero(_value_marks(unescaped) & ~in_string) > MAX_VALUES:
        raise _invalid(path, f"JSON has more than {MAX_VALUES} values")


def _value_marks(data: bytes | Raw) -> Any:
    codes = np.frombuffer(data, np.uint8)
    return (codes == ord(",")) | (codes == ord("[")) | (codes == ord("{"))


def _invalid(path: str, problem: str) -> InvalidRequest:
    return InvalidRequest(f"`{path}`: {problem}" if path else f"The request body: {problem}", path or None)


def _too_deep(path: str) -> InvalidRequest:
    return _invalid(path, f"JSON is nested more than {MAX_DEPTH} levels deep")


def _located(error: msgspec.ValidationError, path: str) -> InvalidRequest:
    match = _LOCATION.fullmatch(str(error))
    assert match
    problem, path = match[1][:300], path + (match[2] or "")
    if field := _NAMED_FIELD.search(problem):
        path += f".{field[1]}"
    return _invalid(path.removeprefix("."), problem)


_ESCAPE = re.compile(rb"\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f]..)|.)", re.IGNORECASE | re.DOTALL)


def _unreadable(data: bytes, error: Exception, path: str) -> InvalidRequest:
    # msgspec reports half a surrogate pair as truncated input, which would mislead.
    for escape in _ESCAPE.finditer(data):
        if escape[1]:
            near = data[max(0, escape.start() - 40) : escape.end()].decode(errors="replace")
            path = _path_to(data, escape.start(), path)
            return _invalid(path, f"a string holds a lone surrogate, half of a UTF-16 pair, at: {near}")
    return _invalid(path, f"not valid JSON in UTF-8 ({error})")


_TOKEN = re.compile(rb'"((?:[^"\\]|\\.)*+)"?(\s*+:)?|[][{},]', re.DOTALL)
_MOST_TOKENS = 100_000


def _path_to(data: bytes, offset: int, path: str) -> str:
    """The field in which `offset` lies, or the start of one that is too deep before it."""
    steps: list[int | str] = []
    for token in islice(_TOKEN.finditer(data), _MOST_TOKENS):
        if token.end() > offset or len(steps) > MAX_DEPTH:
            shown = steps[:3] if len(steps) > MAX_DEPTH else steps
            path += "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in shown)
            break
        if token[0] in (b"[", b"{"):
            steps.append(0 if token[0] == b"[" else "")
        elif token[0] in (b"]", b"}"):
            del steps[-1:]
        elif steps and token[2]:
            steps[-1] = token[1][:64].decode(errors="replace")
        elif steps and token[0] == b"," and isinstance(steps[-1], int):
            steps[-1] += 1
    return path.strip(".")


def from_base64(text: memoryview) -> bytes:
    """`text` is the inside of a JSON string."""
    return msgspec.json.decode(b"".join((b'"', text, b'"')), type=bytes)
