"""Finds what is wrong with a tree when it arrives, so that no row fails later, when it is first read."""

from typing import Any

import msgspec
import numpy as np

from client_sdk.columns import COLUMNS, ID_BYTES, ID_DTYPE, LOGPROBS
from client_sdk.rows.building import ids_in, messages_in, packed_column
from client_sdk.rows.tree import RowTree, TreeTurn


def check_tree(tree: RowTree) -> None:
    """Raises `ValueError`."""
    for tools in tree.tools:
        try:
            msgspec.json.decode(tools, type=list[dict[str, Any]])
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"its tools are no list of schemas: {error}") from None
    for place, turn in enumerate(tree.turns):
        if fault := _fault_in_values(tree, turn) or _fault_in_links(tree, turn, place):
            raise ValueError(f"the turn {turn.id!r:.80} {fault}")
    if any(leaf.turn >= len(tree.turns) for leaf in tree.leaves):
        raise ValueError("a row ends in a turn that is not there")


def _fault_in_values(tree: RowTree, turn: TreeTurn) -> str | None:
    if any(len(packed) % ID_BYTES for packed in (turn.context, turn.sampled, turn.messages)):
        return "has a part of an id"
    # A later gateway may send a column that this SDK cannot have asked for.
    for column in (LOGPROBS, *(COLUMNS[name] for name in turn.columns if name in COLUMNS)):
        if not column.holds(packed_column(turn, column), len(turn.sampled) // ID_BYTES):
            return f"has ids and {column.name} that differ in length"
    places = np.frombuffer(turn.messages, ID_DTYPE)
    if not messages_in(turn) or ((places < 0) | (places >= len(tree.messages))).any():
        return "lacks a message"
    if any(digest not in tree.blobs for digest in turn.blobs()):
        return "lacks a blob"
    return None


def _fault_in_links(tree: RowTree, turn: TreeTurn, place: int) -> str | None:
    if turn.parent is not None:
        if turn.parent >= place or turn.repeat:
            return "does not go on from an earlier turn"
        if turn.drops_last_id and not tree.turns[turn.parent].sampled:
            return "drops an id that is not there"
    elif turn.tools is None or turn.tools >= len(tree.tools):
        return "lacks its tools"
    elif repeat := turn.repeat:
        other = tree.turns[repeat.turn] if repeat.turn < place else None
        if other is None or repeat.ids > ids_in(other) or repeat.messages > messages_in(other):
            return "repeats what no earlier turn has"
    return None
