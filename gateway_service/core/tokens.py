"""Sampled ids, with all that is known of each. They travel in this form from an engine to a stored turn."""

import struct
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from client_sdk.columns import COLUMNS
from gateway_service.errors import EngineFault

ID_BYTES = 4
TOP_LOGPROBS = "top_logprobs"
"""Each item lists `(id, logprob)`. It is for the agent alone: only the columns in `COLUMNS` are stored."""


class SampledTokens(Struct):
    ids: list[int] = []
    columns: dict[str, list[Any]] = {}
    """By name, each with one item for each id."""
    context_columns: dict[str, list[Any]] = {}
    """For the columns that cover the context, the items up to the end of the prompt."""

    def __post_init__(self) -> None:
        for name, items in self.columns.items():
            if len(items) != len(self.ids):
                raise _missing(name)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice) -> "SampledTokens":
        columns = {name: items[part] for name, items in self.columns.items()}
        return SampledTokens(self.ids[part], columns, self.context_columns)

    def extend(self, later: "SampledTokens") -> None:
        self.context_columns = self.context_columns or later.context_columns
        if not later.ids:
            return
        if self.ids and (uneven := self.columns.keys() ^ later.columns.keys()):
            raise _missing(min(uneven))
        self.ids += later.ids
        for name, items in later.columns.items():
            self.columns.setdefault(name, []).extend(items)

    def pack(self, context_tokens: int) -> tuple[bytes, dict[str, bytes]]:
        """The ids and the stored columns, for a turn that adds so many tokens of context before them."""
        columns = {}
        for name, items in self.columns.items():
            if column := COLUMNS.get(name):
                before = self._context_items(name, context_tokens) if column.covers_context else []
                columns[name] = column.pack(before + items)
        return pack_ids(self.ids), columns

    def _context_items(self, name: str, count: int) -> list[Any]:
        items = self.context_columns.get(name, [])
        if len(items) < count:
            raise _missing(name)
        return items[len(items) - count :]


def _missing(column: str) -> EngineFault:
    return EngineFault(f"The engine did not give the {column.replace('_', ' ')} of each token.")


def pack_ids(ids: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(ids)}i", *ids)


def unpack_ids(packed: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(packed) // ID_BYTES}i", packed)


def ids_json(ids: Sequence[int]) -> bytes:
    """A part of a JSON list."""
    return msgspec.json.encode(ids)[1:-1]
