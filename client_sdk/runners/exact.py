"""Samples on their way to another program, where a changed value would change a reward."""

import math
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from client_sdk.plain import MAX_DEPTH

# Booleans, numbers, text and objects. `tolist` would turn a date into a bare number.
JSON_DTYPES = "biufUO"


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
    return _scalar(str(value) if isinstance(value, PurePath) else value, keys)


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
