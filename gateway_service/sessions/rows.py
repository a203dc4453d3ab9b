"""Turns a session's tree into rows, each sampled token trained in exactly one."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from client_sdk.blobs import StoredExperts
from client_sdk.columns import COLUMNS, LOGPROBS, MASK, Column, as_fields
from client_sdk.records import Kind, PackedRow, RecordedTurn, VersionSpan
from gateway_service.core.conversation import Image, Message, Part
from gateway_service.core.tokens import ID_BYTES
from gateway_service.sessions.forks import explain_fork
from gateway_service.sessions.tree import Tree
from gateway_service.sessions.turns import Turn


def build_rows(tree: Tree, leaves: Sequence[tuple[Turn, Kind]]) -> tuple[list[PackedRow], dict[str, int]]:
    """The rows, and the number of sampled tokens that none trains, by reason."""
    builder = _RowBuilder(tree)
    # No export holds a row with a stray placeholder, so the tokens that it shares go to another.
    by_claim = sorted(leaves, key=lambda found: found[0].stray_placeholder)
    built = {leaf.id: builder.row(leaf, kind) for leaf, kind in by_claim}
    rows = [built[leaf.id] for leaf, _ in leaves]
    frozen = {leaf.agent for leaf, kind in leaves if kind == "frozen"}
    dropped: Counter[str] = Counter()
    for turn in tree.turns.values():
        reason = "frozen" if turn.agent in frozen else "wrong_stop_token"
        dropped[reason] += turn.sampled_tokens - builder.trained[turn.id]
    return rows, dict(+dropped)


class _RowBuilder:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.trained = dict.fromkeys(tree.turns, 0)
        self.forks = {turn.id: explain_fork(tree, turn) for turn in tree.turns.values()}

    def row(self, leaf: Turn, kind: Kind) -> PackedRow:
        path = self.tree.path(leaf)
        # Other tools start another root, so the root's are those of every turn.
        assert path[0].frame
        ids, spans = bytearray(), []
        messages: list[dict[str, Any]] = []
        columns = {column: bytearray() for column in _columns_along(path)}
        for turn, child in zip(path, [*path[1:], None], strict=True):
            held = turn.sampled_tokens - bool(child and child.drops_last_id)
            first_trained = held if kind == "frozen" else self._claim(turn, held)
            if turn.parent_id:
                ids += self.tree.expanded_context(turn)
            ids += turn.sampled[: held * ID_BYTES]
            for column, packed in columns.items():
                packed += _items(column, turn, first_trained, held)
            end = len(ids) // ID_BYTES
            messages += map(_as_chat, (*turn.messages, turn.reply))
            spans.append(self._span(turn, end - held, end, len(messages) - 1))
        return PackedRow(
            prompt_ids=self.tree.expanded_context(path[0]),
            response_ids=bytes(ids),
            **as_fields({column: bytes(packed) for column, packed in columns.items()}),
            num_turns=len(path),
            kind=kind,
            messages=messages,
            agent=leaf.agent,
            turns=spans,
            images=[image for turn in path for image in turn.images],
            routed_experts=_experts_along(path),
            stray_placeholder=any(turn.stray_placeholder for turn in path),
            tools=path[0].frame.tools,
        )

    def _claim(self, turn: Turn, held: int) -> int:
        """Takes those of its first `held` tokens that no earlier row trains, and gives where they start."""
        trained_before = self.trained[turn.id]
        self.trained[turn.id] = max(held, trained_before)
        return min(held, trained_before)

    def _span(self, turn: Turn, start: int, end: int, message_index: int) -> RecordedTurn:
        versions = [
            VersionSpan(span.version, start + span.start, min(start + span.end, end))
            for span in turn.weight_versions
            if start + span.start < end
        ]
        return RecordedTurn(
            id=turn.id,
            parent_id=turn.parent_id,
            start=start,
            end=end,
            finish_reason=turn.finish_reason,
            weight_versions=versions,
            sampling=turn.sampling,
            adapter=turn.adapter,
            notes=turn.notes,
            fork=self.forks[turn.id],
            message_index=message_index,
            began_at=turn.began_at,
            seconds=turn.seconds,
            cached_tokens=turn.cached_tokens,
        )


def _columns_along(path: list[Turn]) -> list[Column]:
    """A column that some turn lacks is left out, since a filler would pass for the engine's values."""
    others = [column for name, column in COLUMNS.items() if all(name in turn.columns for turn in path)]
    return [MASK, LOGPROBS, *others]


def _experts_along(path: list[Turn]) -> StoredExperts | None:
    """No turn has the experts of its last token, so it is all the same whether its child drops that."""
    parts = [turn.experts for turn in path if turn.experts]
    if len(parts) < len(path):
        return None
    return replace(parts[0], digests=tuple(digest for part in parts for digest in part.digests))


def _items(column: Column, turn: Turn, start: int, end: int) -> bytes:
    """What a turn adds to a row that trains its sampled tokens from `start`, and holds them up to `end`."""
    untrained = start + (turn.context_tokens if turn.parent_id else 0)
    return column.pack(column.blank(1)) * untrained + column.cut(turn.packed(column), start, end)


def _as_chat(message: Message) -> dict[str, Any]:
    extras = {
        "reasoning_content": message.reasoning,
        "tool_calls": [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ],
        "tool_call_id": message.tool_call_id,
        "name": message.name,
    }
    content = message.content if isinstance(message.content, str) else list(map(_as_part, message.content))
    return {"role": message.role, "content": content} | {k: v for k, v in extras.items() if v}


def _as_part(part: Part) -> dict[str, str]:
    if isinstance(part, Image):
        return {"type": "image", "digest": part.digest}
    return {"type": "text", "text": part.text}
