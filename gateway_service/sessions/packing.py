"""Puts the turns of some rows in the form in which they are sent, with nothing in it twice."""

from collections.abc import Sequence
from typing import Any, TypeVar

from client_sdk.columns import ID_BYTES
from client_sdk.records import Fork
from client_sdk.rows.tree import Leaf, Repeat, TreeTurn
from gateway_service.core.conversation import Image, Message, Part
from gateway_service.core.tokens import pack_ids
from gateway_service.sessions.deltas import shared_length
from gateway_service.sessions.forks import Forks
from gateway_service.sessions.rows import Share
from gateway_service.sessions.tree import Tree
from gateway_service.sessions.turns import Turn

T = TypeVar("T")


class Packing:
    def __init__(self, tree: Tree, shares: Sequence[Share]) -> None:
        self._tree = tree
        self._forks = Forks(tree)
        self._messages: dict[Message, int] = {}
        self._tools: dict[bytes, int] = {}
        self._roots: dict[str, Turn] = {}
        """Of each turn that is packed."""
        self._root_messages: dict[str, bytes] = {}
        held = _ancestry(tree, [share.leaf for share in shares])
        turns = [turn for turn in tree.turns.values() if turn.id in held]
        self.places = {turn.id: place for place, turn in enumerate(turns)}
        self.turns = list(map(self._packed, turns))
        self.leaves = [
            Leaf(self.places[share.leaf.id], share.kind, share.trains_from, share.leaf.agent)
            for share in shares
        ]
        self.messages = list(map(_as_chat, self._messages))
        self.tools = list(self._tools)

    def _packed(self, turn: Turn) -> TreeTurn:
        context = self._tree.expanded_context(turn)
        messages = pack_ids([_place_in(self._messages, message) for message in (*turn.messages, turn.reply)])
        fork, repeat = self._forks.explain(turn), None
        if turn.parent_id:
            self._roots[turn.id] = self._roots[turn.parent_id]
        else:
            repeat = self._repeat(fork, context, messages)
            self._roots[turn.id], self._root_messages[turn.id] = turn, messages
        return TreeTurn(
            id=turn.id,
            parent=self.places[turn.parent_id] if turn.parent_id else None,
            drops_last_id=turn.drops_last_id,
            repeat=repeat,
            context=context[repeat.ids * ID_BYTES :] if repeat else context,
            sampled=turn.sampled,
            logprobs=turn.logprobs,
            columns=turn.columns,
            messages=messages[repeat.messages * ID_BYTES :] if repeat else messages,
            tools=_place_in(self._tools, turn.frame.tools) if turn.frame else None,
            images=turn.images,
            experts=turn.experts,
            stray_placeholder=turn.stray_placeholder,
            finish_reason=turn.finish_reason,
            weight_versions=turn.weight_versions,
            sampling=turn.sampling,
            adapter=turn.adapter,
            notes=turn.notes,
            fork=fork,
            began_at=turn.began_at,
            seconds=turn.seconds,
            cached_tokens=turn.cached_tokens,
        )

    def _repeat(self, fork: Fork | None, context: bytes, messages: bytes) -> Repeat | None:
        """A root's fork names the turn that it goes on from, or else the root that it is most like."""
        if fork is None or (other := self._roots.get(fork.other_id)) is None:
            return None
        return Repeat(
            self.places[other.id],
            ids=_common_ids(self._tree.expanded_context(other), context),
            messages=_common_ids(self._root_messages[other.id], messages),
        )


def _ancestry(tree: Tree, leaves: list[Turn]) -> set[str]:
    ids = {leaf.id for leaf in leaves}
    for turn in reversed(tree.turns.values()):
        if turn.id in ids and turn.parent_id:
            ids.add(turn.parent_id)
    return ids


def _place_in(places: dict[T, int], value: T) -> int:
    return places.setdefault(value, len(places))


def _common_ids(one: bytes, other: bytes) -> int:
    return shared_length(one, 0, other, 0) // ID_BYTES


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
