"""What is recorded for each token beside its id. Turns, rows, saved batches and exports loop over these."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec import Struct

ID_DTYPE = "<i4"
ID_BYTES = 4
_LENGTH_BYTES = 4


class Column(Struct, frozen=True):
    """One item for each token of a response. Packed items can be joined as they are."""

    name: str
    dtype: str
    fill: float = 0
    """The item of a token that the row does not train. In a ragged column, that is an empty list."""
    ragged: bool = False
    """Each item is a list of any length, and is packed after its length."""

    def copy(self, items: Sequence[Any]) -> list[Any]:
        if self.ragged:
            return [list(item) for item in items]
        return list(items)

    def blank(self, count: int) -> list[Any]:
        if self.ragged:
            return [[] for _ in range(count)]
        return [self.fill] * count

    def pack(self, items: Sequence[Any]) -> bytes:
        if not self.ragged:
            return self._pack_values(items)
        return b"".join(
            len(item).to_bytes(_LENGTH_BYTES, "little") + self._pack_values(item) for item in items
        )

    def unpack(self, packed: bytes) -> list[Any]:
        if not self.ragged:
            return self._unpack_values(packed)
        bounds = pairwise(self._offsets(packed))
        return [self._unpack_values(packed[start + _LENGTH_BYTES : end]) for start, end in bounds]

    def cut(self, packed: bytes, start: int, end: int) -> bytes:
        """The packed items from `start` up to `end`."""
        if self.ragged:
            offsets = self._offsets(packed)
            return packed[offsets[start] : offsets[end]]
        return packed[start * self._value_bytes : end * self._value_bytes]

    def holds(self, packed: bytes, count: int) -> bool:
        """Whether `packed` is just so many items."""
        if not self.ragged:
            return len(packed) == count * self._value_bytes
        offsets = self._offsets(packed)
        return (len(offsets) - 1, offsets[-1]) == (count, len(packed))

    def _offsets(self, packed: bytes) -> list[int]:
        """Where each ragged item starts, and where the last one ends."""
        offsets, value_bytes = [0], self._value_bytes
        while (at := offsets[-1]) < len(packed):
            count = int.from_bytes(packed[at : at + _LENGTH_BYTES], "little")
            offsets.append(at + _LENGTH_BYTES + count * value_bytes)
        return offsets

    @property
    def _value_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize

    def _pack_values(self, values: Sequence[float]) -> bytes:
        array = np.array(values, self.dtype)
        if array.ndim != 1:
            raise ValueError(f"The column {self.name} takes a number a token, or if ragged a flat list.")
        return array.tobytes()

    def _unpack_values(self, packed: bytes) -> list[Any]:
        values: list[Any] = np.frombuffer(packed, self.dtype).tolist()
        return values


MASK = Column("response_mask", "u1")
LOGPROBS = Column("response_logprobs", "<f8", fill=0.0)
SAMPLING_MASK = Column("sampling_mask", ID_DTYPE, ragged=True)
TEACHER_LOGPROBS = Column("teacher_logprobs", "<f8", fill=0.0)

COLUMNS = {column.name: column for column in (MASK, LOGPROBS, SAMPLING_MASK, TEACHER_LOGPROBS)}


def column_named(name: str) -> Column:
    if name not in COLUMNS:
        raise ValueError(f"a row has the column {name!r:.80}, which needs a later release of rollout-gateway")
    return COLUMNS[name]


def columns_of(row: Any) -> dict[Column, Any]:
    """All of a `Trajectory`'s or a `PackedRow`'s columns, whether or not they have a field of their own."""
    others = {column_named(name): items for name, items in row.columns.items()}
    return {MASK: row.response_mask, LOGPROBS: row.response_logprobs, **others}


def as_fields(columns: dict[Column, Any]) -> dict[str, Any]:
    """The fields of a row that has these columns."""
    others = {column.name: items for column, items in columns.items()}
    return {MASK.name: others.pop(MASK.name), LOGPROBS.name: others.pop(LOGPROBS.name), "columns": others}
