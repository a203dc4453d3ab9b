"""Stands in a row's field until that is first read."""

from collections.abc import Iterator
from copy import copy, deepcopy
from enum import Enum
from typing import Any, Self

import msgspec


class Deferred(Enum):
    """Only what reads a struct's fields past its attributes meets one: `==`, `repr`, pickle and msgspec.

    It is an enum because msgspec asks an enum for the value to encode, and asks no other object.
    """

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
        if name == "_value_":
            return msgspec.to_builtins(self.peek(), builtin_types=(bytes,))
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
