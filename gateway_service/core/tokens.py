"""Sampled ids, with all that is known of each. They travel in this form from an engine to a stored turn."""

import struct
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from client_sdk.columns import COLUMNS
from client_sdk.columns import ID_BYTES as ID_BYTES
from gateway_service.errors import EngineFault

TOP_LOGPROBS = "top_logprobs"
"""Each item lists `(id, logprob)`. It is for the agent alone: only the columns in `COLUMNS` are stored."""
UNCUT_LOGPROBS = "uncut_logprobs"
"""For the agent too: what it is shown where the stored logprobs are those within a sampling mask."""


class SampledTokens(Struct):
    ids: list[int] = []
    columns: dict[str, list[Any]] = {}
    """By name, each with one item for each id."""

    def __post_init__(self) -> None:
        for name, items in self.columns.items():
            if len(items) != len(self.ids):
                raise _missing(name)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice) -> "SampledTokens":
        columns = {name: items[part] for name, items in self.columns.items()}
        return SampledTokens(self.ids[part], columns)

    def extend(self, later: "SampledTokens") -> None:
        if not later.ids:
            return
        if self.ids and (uneven := self.columns.keys() ^ later.columns.keys()):
            raise _missing(min(uneven))
        self.ids += later.ids
        for name, items in later.columns.items():
            self.columns.setdefault(name, []).extend(items)

    def pack(self) -> tuple[bytes, dict[str, bytes]]:
        """The ids and the stored columns."""
        columns = {name: COLUMNS[name].pack(items) for name, items in self.columns.items() if name in COLUMNS}
        return pack_ids(self.ids), columns


def _missing(column: str) -> EngineFault:
    return EngineFault(f"The engine did not give the {column.replace('_', ' ')} of each token.")


def pack_ids(ids: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(ids)}i", *ids)


def unpack_ids(packed: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(packed) // ID_BYTES}i", packed)


def ids_json(ids: Sequence[int]) -> bytes:
    """A part of a JSON list."""
    return msgspec.json.encode(ids)[1:-1]
