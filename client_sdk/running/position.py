"""How far a buffer has come in its source."""

from collections.abc import AsyncIterable, AsyncIterator, Mapping
from itertools import count
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct

from client_sdk.calling import call
from client_sdk.runners.base import Sample, require_sample
from client_sdk.running.scheduler import Source

Count = Annotated[int, Meta(ge=0)]


class Position(Struct, frozen=True, omit_defaults=True):
    """The first `drawn` samples are done with, except those whose indices are `pending`."""

    format_version: Literal[1]
    step: Count
    drawn: Count
    pending: list[Count]
    weight_version: str | None = None

    @classmethod
    def of(cls, state: Mapping[str, Any] | None) -> Self:
        if state is None:
            return cls(1, step=0, drawn=0, pending=[])
        try:
            return msgspec.convert(state, cls)
        except msgspec.ValidationError as error:
            raise ValueError(f"state must be what state_dict() gave: {error}") from None

    def __post_init__(self) -> None:
        if any(index >= self.drawn for index in self.pending):
            raise ValueError("A pending sample was never drawn")

    async def rest_of(self, source: Source[Sample]) -> AsyncIterator[tuple[int, dict[str, Any]]]:
        """The samples that are not done with, each after its index."""
        pending = set(self.pending)
        indices = count()

        def is_wanted(index: int) -> bool:
            return index >= self.drawn or index in pending

        if isinstance(source, AsyncIterable):
            async for sample in source:
                if is_wanted(index := next(indices)):
                    yield index, require_sample(sample, f"Sample {index}")
        else:
            numbered = await call(lambda: zip(source, indices, strict=False))
            wanted = ((index, sample) for sample, index in numbered if is_wanted(index))
            # In a thread, so that a data loader that waits holds up no episode.
            while drawn := await call(lambda: next(wanted, None)):
                index, sample = drawn
                yield index, require_sample(sample, f"Sample {index}")
        if (length := next(indices)) < self.drawn:
            raise ValueError(
                f"The state has drawn {self.drawn} samples, and this source has {length}. "
                "Give the same source, from its start."
            )
