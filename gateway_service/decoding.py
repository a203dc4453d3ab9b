"""JSON from a caller, as a typed value or an error that names the field."""

import re
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from gateway_service.errors import InvalidRequest

T = TypeVar("T")

MAX_DEPTH = 64

_decoder = cache(msgspec.json.Decoder)
_LOCATION = re.compile(r"(.*?)(?: - at (?:`key` in )?`\$(.*)`)?", re.DOTALL)
_NAMED_FIELD = re.compile(r"(?:missing required|unknown) field `(.*)`", re.DOTALL)


def decode(data: bytes | Raw, shape: type[T], path: str = "") -> T:
    """`path` says where in the body `data` lies."""
    try:
        value: T = _decoder(shape).decode(data)
    except msgspec.ValidationError as error:
        raise _located(error, path) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _unreadable(bytes(data), error, path) from None
    except RecursionError:
        raise _too_deep(path) from None
    return value


def convert(value: object, shape: type[T], path: str = "", *, strict: bool = True) -> T:
    try:
        return msgspec.convert(value, shape, str_keys=True, strict=strict)
    except msgspec.ValidationError as error:
        raise _located(error, path) from None


def limit_depth(value: object, path: str) -> None:
    """For the parts of a request that may hold any JSON: templates and encoders recurse over them."""
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return
        level = [part for item in containers for part in (item.values() if isinstance(item, dict) else item)]
    raise _too_deep(path)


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
            return _invalid(path, f"a string holds a lone surrogate, half of a UTF-16 pair, at: {near}")
    return _invalid(path, f"not valid JSON in UTF-8 ({error})")
