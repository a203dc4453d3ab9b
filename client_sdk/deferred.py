"""Stands in a row's field until that is first read."""

from collections.abc import Iterator
from copy import copy, deepcopy
from dataclasses import make_dataclass
from enum import Enum
from typing import Any, Self

import msgspec

from client_sdk.blobs import PackedExperts


class Deferred:
    """Only what reads a struct's fields past its attributes meets one: msgspec and its `structs.asdict`."""

    @classmethod
    def of(cls, source: object, field: str) -> Self:
        """The method `field` of `source` builds the value. Once that is kept, `source` is `None`."""
        deferred = object.__new__(cls)
        vars(deferred).update(source=source, field=field)
        return deferred

    def peek(self) -> Any:
        """The value, to be read and let go."""
        source = self.source
        return vars(self)["kept"] if source is None else getattr(source, self.field)()

    def keep(self) -> Any:
        """The one value of all that hold this, as a row and its shallow copies do."""
        kept = vars(self).setdefault("kept", self.peek())
        vars(self)["source"] = None
        return kept

    def __getattr__(self, name: str) -> Any:
        return getattr(self.keep(), name)

    def __eq__(self, other: object) -> bool:
        return bool(self.peek() == (other.peek() if isinstance(other, Deferred) else other))

    def __repr__(self) -> str:
        return repr(self.peek())

    __str__ = __repr__

    def __reduce_ex__(self, protocol: object) -> Any:
        return copy, (self.peek(),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return deepcopy(self.peek(), memo)

    def __bool__(self) -> bool:
        return bool(self.peek())


class DeferredItems(Deferred, Enum):
    """For a list or a dict. It is an enum because msgspec asks an enum for the value to encode."""

    def __getattr__(self, name: str) -> Any:
        return msgspec.to_builtins(self.peek()) if name == "_value_" else super().__getattr__(name)

    def __len__(self) -> int:
        return len(self.keep())

    def __iter__(self) -> Iterator[Any]:
        yield from self.keep()

    def __getitem__(self, key: Any) -> Any:
        return self.keep()[key]

    def __setitem__(self, key: Any, item: Any) -> None:
        self.keep()[key] = item

    def __add__(self, other: Any) -> Any:
        return self.keep() + other

    def __radd__(self, other: Any) -> Any:
        return other + self.keep()


class DeferredExperts(Deferred):
    """To msgspec a dataclass, since `to_builtins` would leave the bytes in an enum's value as they are."""

    __dataclass_fields__ = vars(make_dataclass("_", PackedExperts.__struct_fields__))["__dataclass_fields__"]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.peek(), name)
