"""A turn that repeats much of an earlier one, its base, is stored as what is new in it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, islice
from typing import ClassVar, NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from gateway_service.core.conversation import DIGEST_BYTES, Message
from gateway_service.core.images import added_tokens
from gateway_service.core.tokens import ID_BYTES
from gateway_service.sessions.deltas import Copy, Delta, find_copies, parts, uncopied
from gateway_service.sessions.matching import next_link
from gateway_service.sessions.tree import Tree
from gateway_service.sessions.turns import Frame, Turn, encode_turn

COMPARED_BASES = 6
OPENING_CHARS = 256
# What these take in memory.
POINTER_BYTES, VIEW_BYTES, MESSAGE_BYTES = 8, 320, 512


class Revision(NamedTuple):
    """Stored as an array, which no reader can take for a whole turn."""

    base_id: str
    turn: Turn
    """Without its frame, messages and context, and with only its first link."""
    messages: list[Copy]
    said: Delta
    """The frame and the other messages, from the frame and the texts that `messages` leaves over."""
    context: Delta


class RevisedTurn(Turn, frozen=True, kw_only=True):
    """Holds its messages and ids in common with its base, and works out the rest when it is asked for."""

    shares_context: ClassVar[bool] = True
    pieces: Sequence[memoryview]
    first_link: bytes

    @property  # type: ignore[misc]
    def context(self) -> bytes:
        return b"".join(self.pieces)

    @property
    def context_tokens(self) -> int:
        return sum(map(len, self.pieces)) // ID_BYTES + added_tokens(self.images)

    @property  # type: ignore[misc]
    def links(self) -> bytes:
        # A root's first link is that of its first message. Any other turn's is that of the echo before it.
        digests = (message.digest for message in self.messages[0 if self.parent_id else 1 : -1])
        links = list(accumulate(digests, next_link, initial=self.first_link)) if self.first_link else []
        return b"".join(links)


_decode_entry = msgspec.msgpack.Decoder(Turn | Revision).decode
_decode_said = msgspec.msgpack.Decoder(tuple[Frame | None, tuple[Message, ...]]).decode


def decode_entry(tree: Tree, entry: bytes) -> tuple[Turn, int]:
    """The turn, and the bytes that it holds apart from earlier turns. `tree` has the log before it."""
    stored = _decode_entry(entry)
    if isinstance(stored, Turn):
        return stored, len(entry)
    source = _source(tree, tree.turns[stored.base_id], stored.turn)
    earlier = _messages_of(source)
    texts = _left_over(source[0].frame, earlier, stored.messages) if stored.said.copies else b""
    said = b"".join(stored.said.pieces([memoryview(texts)]))
    frame, new = _decode_said(said)
    messages: list[Message] = []
    for own, copied in parts(new, stored.messages):
        messages += own + earlier[copied]
    pieces = stored.context.pieces(_pieces_of(source))
    size = len(entry) - len(stored.said.new) + len(said) + MESSAGE_BYTES * len(new)
    shared = {id(piece) for turn in source if isinstance(turn, RevisedTurn) for piece in turn.pieces}
    size += POINTER_BYTES * (len(messages) + len(pieces)) + VIEW_BYTES * len(set(map(id, pieces)) - shared)
    if frame and frame == source[0].frame:
        frame, size = source[0].frame, size - len(frame.tools) - len(frame.template_kwargs)
    fields = asdict(replace(stored.turn, frame=frame, messages=messages))
    return RevisedTurn(**fields, pieces=tuple(pieces), first_link=stored.turn.links), size


class Reviser:
    """Finds a base for each new turn of one tree."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._holders: dict[int, Turn] = {}
        """By a mark, the latest turn with that mark in its frame or near either end of its messages."""
        self._indexed = 0

    def encode(self, turn: Turn) -> bytes:
        sources = [source for base in self._bases(turn) if (source := _source(self._tree, base, turn))]
        if not sources:
            return encode_turn(turn)
        marks = list(_weighed_marks(turn.frame, turn.messages))
        source = max(sources, key=lambda source: _likeness(source, marks))
        earlier, messages = _messages_of(source), tuple(turn.messages)
        copies = find_copies(earlier, messages, block=1)
        said = msgspec.msgpack.encode((turn.frame, list(chain(*uncopied(messages, copies)))))
        revision = Revision(
            base_id=source[-1].id,
            turn=replace(turn, frame=None, messages=(), context=b"", links=turn.links[:DIGEST_BYTES]),
            messages=copies,
            said=Delta.of(_left_over(source[0].frame, earlier, copies), said),
            context=Delta.of(b"".join(_pieces_of(source)), turn.context),
        )
        return msgspec.msgpack.encode(revision)

    def _bases(self, turn: Turn) -> list[Turn]:
        """The likeliest: the turn that is echoed, those that hold its last messages, and the latest."""
        turns = self._tree.turns
        for other in islice(turns.values(), self._indexed, None):
            ends = [*other.messages[:2], *other.messages[-4:], other.reply]
            self._holders |= {mark: other for mark, _ in _weighed_marks(other.frame, ends)}
        self._indexed = len(turns)
        holders = (self._holders.get(mark) for mark, _ in _weighed_marks(turn.frame, reversed(turn.messages)))
        found = filter(None, chain([turns.get(turn.echoed_id or "")], holders, [self._tree.latest]))
        return list({base.id: base for base in found}.values())[:COMPARED_BASES]


def _weighed_marks(frame: Frame | None, messages: Iterable[Message]) -> Iterator[tuple[int, int]]:
    """A message is known by the whole of it, and also by how it opens, since it may have grown."""
    for message in messages:
        text = message.text
        weight = (
            1 + len(text) + len(message.reasoning) + sum(len(call.arguments) for call in message.tool_calls)
        )
        yield hash(message), weight
        yield hash((text[:OPENING_CHARS], *(call.id for call in message.tool_calls))), weight
    if frame:
        yield hash(frame), len(frame.tools)


def _likeness(source: Sequence[Turn], marks: Iterable[tuple[int, int]]) -> int:
    held = dict(_weighed_marks(source[0].frame, _messages_of(source)))
    return sum(min(weight, held.get(mark, 0)) for mark, weight in marks)


def _source(tree: Tree, base: Turn, turn: Turn) -> list[Turn]:
    """The turns that `turn` may copy from: those down to its base that it does not itself continue."""
    continued = {other.id for other in tree.path(turn)}
    return [other for other in tree.path(base) if other.id not in continued]


def _messages_of(source: Sequence[Turn]) -> tuple[Message, ...]:
    return tuple(chain.from_iterable((*turn.messages, turn.reply) for turn in source))


def _pieces_of(source: Sequence[Turn]) -> list[memoryview]:
    pieces: list[memoryview] = []
    for turn in source:
        pieces += turn.pieces if isinstance(turn, RevisedTurn) else [memoryview(turn.context)]
        pieces.append(memoryview(turn.sampled))
    return pieces


def _left_over(frame: Frame | None, messages: Sequence[Message], copies: Sequence[Copy]) -> bytes:
    """Stored revisions count bytes in this, so it must never change."""
    copied = set(chain.from_iterable(range(start, end) for _, start, end in copies))
    texts = []
    for index, message in enumerate(messages):
        if index not in copied:
            texts += [message.text, message.reasoning, *(call.arguments for call in message.tool_calls)]
    return (frame.tools + frame.template_kwargs if frame else b"") + "".join(texts).encode()
