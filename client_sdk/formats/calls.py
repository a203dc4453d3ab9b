"""The tool calls of a row's message, for people to read."""

from collections.abc import Iterator, Mapping
from typing import Any


def functions_called(message: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The `function` of each call that names one. A saved file's messages may have any shape."""
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list) else []:
        match call:
            case {"function": {"name": _} as function}:
                yield function
