"""Builds a row, or any one part of it, from the turns on its path. The gateway and the SDK both do."""

from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from client_sdk.blobs import ImageSpan, StoredExperts
from client_sdk.columns import COLUMNS, ID_BYTES, ID_DTYPE, LOGPROBS, MASK, Column, as_fields
from client_sdk.records import PackedRow, RecordedTurn, VersionSpan
from client_sdk.rows.tree import Leaf, RowTree, TreeTurn


class Step(Struct, frozen=True):
    """A turn at its place in a row. The fields after `span` sum up the row as far as this turn."""

    before: "Step | None"
    turn: TreeTurn
    span: RecordedTurn
    root: TreeTurn
    num_turns: int
    num_messages: int
    columns: frozenset[str]
    """One that some turn lacks is left out, since a filler would pass for the engine's values."""
    has_experts: bool
    has_images: bool
    stray_placeholder: bool

    def without_last_id(self) -> "Step":
        end = self.span.end - 1
        span = replace(self.span, end=end, weight_versions=_moved(self.span.weight_versions, 0, end))
        return replace(self, span=span)


class Row(Struct, frozen=True):
    """It holds nothing of its own: each part is built anew when it is asked for."""

    tree: RowTree
    leaf: Leaf
    last: Step

    def packed(self) -> PackedRow:
        return PackedRow(
            prompt_ids=self.prompt_ids(),
            response_ids=self.response_ids(),
            **as_fields({column: self.items(column) for column in (MASK, LOGPROBS, *self.other_columns())}),
            num_turns=self.last.num_turns,
            kind=self.leaf.kind,
            messages=self.messages(),
            agent=self.leaf.agent,
            turns=self.spans(),
            images=self.images(),
            routed_experts=self.experts(),
            stray_placeholder=self.last.stray_placeholder,
            tools=self.tools(),
        )

    @property
    def tokens(self) -> int:
        return ids_in(self.last.root) + self.last.span.end

    @property
    def trained_tokens(self) -> int:
        start = self.leaf.trains_from
        return sum(step.span.end - max(step.span.start, start) for step in self._path(after=start))

    @property
    def is_beyond_text(self) -> bool:
        last = self.last
        return bool(self.other_columns() or last.has_images or last.has_experts or last.stray_placeholder)

    def prompt_ids(self) -> bytes:
        return self._of_root("context", "ids")

    def response_ids(self) -> bytes:
        parts = []
        for step in self._path():
            if step.before:
                parts.append(step.turn.context)
            parts.append(step.turn.sampled[: (step.span.end - step.span.start) * ID_BYTES])
        return b"".join(parts)

    def other_columns(self) -> list[Column]:
        return [column for name, column in COLUMNS.items() if name in self.last.columns]

    def items(self, column: Column) -> bytes:
        blank, parts, done = column.pack(column.blank(1)), [], 0
        for step in self._path(after=self.leaf.trains_from):
            start, end = step.span.start, step.span.end
            first = max(start, self.leaf.trains_from)
            parts.append(blank * (first - done))
            parts.append(column.cut(packed_column(step.turn, column), first - start, end - start))
            done = end
        return b"".join([*parts, blank * (self.last.span.end - done)])

    def messages(self) -> list[dict[str, Any]]:
        """The tree's own, which other rows hold too."""
        later = (step.turn.messages for step in self._path()[1:])
        places = b"".join([self._of_root("messages", "messages"), *later])
        return [self.tree.messages[place] for place in np.frombuffer(places, ID_DTYPE).tolist()]

    def spans(self) -> list[RecordedTurn]:
        """Other rows hold the same ones."""
        return [step.span for step in self._path()]

    def images(self) -> list[ImageSpan]:
        return [image for step in self._path() for image in step.turn.images] if self.last.has_images else []

    def experts(self) -> StoredExperts | None:
        """No turn has the experts of its last token, so it is all the same whether its child drops that."""
        if not self.last.has_experts:
            return None
        parts = [step.turn.experts for step in self._path() if step.turn.experts]
        return replace(parts[0], digests=tuple(digest for part in parts for digest in part.digests))

    def tools(self) -> bytes:
        assert self.last.root.tools is not None
        return self.tree.tools[self.last.root.tools]

    def _path(self, after: int = -1) -> list[Step]:
        """The steps that end past the offset `after`, the earliest first."""
        path = []
        step: Step | None = self.last
        while step and step.span.end > after:
            path.append(step)
            step = step.before
        return path[::-1]

    def _of_root(self, field: str, count: str) -> bytes:
        """The root's `field`, after what it repeats of earlier roots. `count` names that in a `Repeat`."""
        turn, parts, wanted = self.last.root, [], None
        while True:
            repeated = getattr(turn.repeat, count, 0) * ID_BYTES
            if wanted is None or wanted > repeated:
                parts.append(getattr(turn, field)[: None if wanted is None else wanted - repeated])
                wanted = repeated
            if turn.repeat is None or not wanted:
                return b"".join(reversed(parts))
            turn = self.tree.turns[turn.repeat.turn]


def rows_in(tree: RowTree) -> list[Row]:
    steps: list[Step] = []
    for turn in tree.turns:
        before = None if turn.parent is None else steps[turn.parent]
        steps.append(_step(before.without_last_id() if before and turn.drops_last_id else before, turn))
    return [Row(tree, leaf, steps[leaf.turn]) for leaf in tree.leaves]


def ids_in(turn: TreeTurn) -> int:
    """Of its context, with those that it repeats."""
    return len(turn.context) // ID_BYTES + (turn.repeat.ids if turn.repeat else 0)


def messages_in(turn: TreeTurn) -> int:
    return len(turn.messages) // ID_BYTES + (turn.repeat.messages if turn.repeat else 0)


def packed_column(turn: TreeTurn, column: Column) -> bytes:
    if column is MASK:
        return b"\1" * (len(turn.sampled) // ID_BYTES)
    return turn.logprobs if column is LOGPROBS else turn.columns[column.name]


def _step(before: Step | None, turn: TreeTurn) -> Step:
    start = before.span.end + ids_in(turn) if before else 0
    end = start + len(turn.sampled) // ID_BYTES
    num_messages = messages_in(turn) + (before.num_messages if before else 0)
    span = RecordedTurn(
        id=turn.id,
        parent_id=before.turn.id if before else None,
        start=start,
        end=end,
        finish_reason=turn.finish_reason,
        weight_versions=_moved(turn.weight_versions, start, end),
        sampling=turn.sampling,
        adapter=turn.adapter,
        notes=turn.notes,
        fork=turn.fork,
        message_index=num_messages - 1,
        began_at=turn.began_at,
        seconds=turn.seconds,
        cached_tokens=turn.cached_tokens,
    )
    return Step(
        before=before,
        turn=turn,
        span=span,
        root=before.root if before else turn,
        num_turns=before.num_turns + 1 if before else 1,
        num_messages=num_messages,
        columns=before.columns.intersection(turn.columns) if before else frozenset(turn.columns),
        has_experts=turn.experts is not None and (before is None or before.has_experts),
        has_images=bool(turn.images or (before and before.has_images)),
        stray_placeholder=bool(turn.stray_placeholder or (before and before.stray_placeholder)),
    )


def _moved(versions: list[VersionSpan], by: int, end: int) -> list[VersionSpan]:
    """And cut off at `end`."""
    kept = (span for span in versions if span.start + by < end)
    return [VersionSpan(span.version, span.start + by, min(span.end + by, end)) for span in kept]
