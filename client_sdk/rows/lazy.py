"""Rows whose large fields are built when they are first read, and ways to look at any row without that.

A field that was read is the caller's to change, so it stays in memory. The SDK's own passes keep none.
"""

from collections.abc import Container, Mapping, Sequence
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import structs

from client_sdk.blobs import PackedExperts, RowImage
from client_sdk.columns import ID_BYTES, ID_DTYPE, LOGPROBS, MASK, as_fields, columns_of
from client_sdk.deferred import Deferred, DeferredExperts, DeferredItems
from client_sdk.records import RecordedTurn, Trajectory, TurnSpan, own_turn
from client_sdk.rows.building import Row, ids_in, rows_in
from client_sdk.rows.tree import RowTree

BUILT_AT_ONCE = 4
"""Rows with at most so many times the tokens of their tree, since little would be saved."""

Label = Literal["reward", "advantage"]


class _Source:
    """It has a method for each field that can be deferred."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.labels: dict[Label, Mapping[str, float]] = {}
        self.given_turns: dict[str, TurnSpan] = {}
        """Those that a caller already holds."""

    def prompt_ids(self) -> Any:
        return np.frombuffer(self.row.prompt_ids(), ID_DTYPE).tolist()

    def response_ids(self) -> Any:
        return np.frombuffer(self.row.response_ids(), ID_DTYPE).tolist()

    def response_mask(self) -> list[int]:
        return MASK.unpack(self.row.items(MASK))

    def response_logprobs(self) -> list[float]:
        return LOGPROBS.unpack(self.row.items(LOGPROBS))

    def columns(self) -> dict[str, list[Any]]:
        return {column.name: column.unpack(self.row.items(column)) for column in self.row.other_columns()}

    def messages(self) -> Any:
        # A deep copy, and a quick one.
        return msgspec.to_builtins(self.row.messages())

    def turns(self) -> list[TurnSpan]:
        return [self.given_turns.get(span.id) or self.new_turn(span) for span in self.row.spans()]

    def packed_experts(self) -> PackedExperts | None:
        experts = self.row.experts()
        return None if experts is None else experts.filled(self.row.tree.blobs)

    def tools(self) -> Any:
        return msgspec.json.decode(self.row.tools())

    def new_turn(self, span: RecordedTurn) -> TurnSpan:
        turn = own_turn(span)
        for label, values in self.labels.items():
            setattr(turn, label, values.get(turn.id))
        return turn


class _LazyTrajectory(Trajectory, kw_only=True):
    """A class of its own, since the look at each attribute makes reading one twenty times as slow."""

    def __post_init__(self) -> None:
        """Builds nothing."""

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if isinstance(value, Deferred):
            structs.force_setattr(self, name, value := value.keep())
        return value

    def __eq__(self, other: Any) -> bool:
        if type(other) not in (Trajectory, _LazyTrajectory):
            return NotImplemented
        return structs.astuple(self) == structs.astuple(other)

    __ne__ = object.__ne__

    def __repr__(self) -> str:
        return repr(built_copy(self))

    def __reduce__(self) -> Any:
        return built_copy(self).__reduce__()


def trajectories_in(tree: RowTree) -> list[Trajectory]:
    rows = rows_in(tree)
    sent_ids = sum(len(turn.context) + len(turn.sampled) for turn in tree.turns) // ID_BYTES
    if sum(row.tokens for row in rows) <= BUILT_AT_ONCE * sent_ids:
        return [row.packed().unpack(tree.blobs) for row in rows]
    images = {image: image.filled(tree.blobs) for turn in tree.turns for image in turn.images}
    return [_deferred(row, [images[image] for image in row.images()]) for row in rows]


def _deferred(row: Row, images: list[RowImage]) -> Trajectory:
    fields = _deferred_fields(row, ["prompt_ids", "response_ids", "messages", "turns", "tools"])
    if row.last.has_experts:
        fields["packed_experts"] = DeferredExperts.of(_Source(row), "packed_experts")
    return _LazyTrajectory(
        **fields,
        num_turns=row.last.num_turns,
        kind=row.leaf.kind,
        agent=row.leaf.agent,
        images=images,
        stray_placeholder=row.last.stray_placeholder,
    )


def _deferred_fields(row: Row, names: Sequence[str] = ()) -> dict[str, Any]:
    """Its columns, and those in `names`."""
    source, others = _Source(row), ["columns"] if row.other_columns() else []
    return {name: DeferredItems.of(source, name) for name in (MASK.name, LOGPROBS.name, *others, *names)}


def _source_of(row: Trajectory, name: str) -> _Source | None:
    """None if the field is built."""
    value = object.__getattribute__(row, name)
    return value.source if isinstance(value, Deferred) and value.field == name else None


def peek(row: Trajectory, name: str) -> Any:
    """A field, only to be read."""
    source = _source_of(row, name)
    return getattr(source, name)() if source else getattr(row, name)


def built_copy(row: Trajectory) -> Trajectory:
    """Only to be read. What was built for it goes with it."""
    if not isinstance(row, _LazyTrajectory):
        return row
    return Trajectory(**{name: peek(row, name) for name in row.__struct_fields__})


def token_count(row: Trajectory) -> int:
    prompt, response = _source_of(row, "prompt_ids"), _source_of(row, "response_ids")
    in_prompt = ids_in(prompt.row.last.root) if prompt else len(row.prompt_ids)
    return in_prompt + (response.row.last.span.end if response else len(row.response_ids))


def trained_count(row: Trajectory) -> int:
    source = _source_of(row, MASK.name)
    return source.row.trained_tokens if source else sum(row.response_mask)


def recorded_turns(row: Trajectory) -> Sequence[RecordedTurn]:
    """Only to be read, and without what they earned."""
    if source := _source_of(row, "turns"):
        return [source.given_turns.get(span.id, span) for span in source.row.spans()]
    return row.turns


def turns_except(row: Trajectory, ids: Container[str]) -> list[TurnSpan]:
    """The very ones that `row.turns` holds, or will."""
    if (source := _source_of(row, "turns")) is None:
        return [turn for turn in row.turns if turn.id not in ids]
    spans = (span for span in source.row.spans() if span.id not in ids)
    return [source.given_turns.setdefault(span.id, source.new_turn(span)) for span in spans]


def label_turns(row: Trajectory, label: Label, values: Mapping[str, float]) -> None:
    """A turn whose id is not in `values` gets `None`. The row may keep them, so they must not change."""
    if source := _source_of(row, "turns"):
        source.labels[label] = values
    for turn in source.given_turns.values() if source else row.turns:
        setattr(turn, label, values.get(turn.id))


def untrained(row: Trajectory) -> Trajectory:
    """With fillers in all of its columns. For a row that no caller has seen yet."""
    if source := _source_of(row, MASK.name):
        leaf = structs.replace(source.row.leaf, trains_from=source.row.last.span.end)
        return structs.replace(row, **_deferred_fields(structs.replace(source.row, leaf=leaf)))
    columns = {column: column.blank(len(items)) for column, items in columns_of(row).items()}
    return structs.replace(row, **as_fields(columns))
