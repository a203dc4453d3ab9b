"""A replica's copies of sessions. Turns never change, so a copy can be behind but never wrong."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from client_sdk.records import Status
from gateway_service.conversation import digest
from gateway_service.sessions.tree import Tree
from gateway_service.sessions.turns import ID_BYTES, Header, Turn, decode_header, decode_turn, encode_turn
from gateway_service.stores.base import Entry, HistoryLost, Store, Tail

# What a copy takes in memory, beyond the bytes that it was decoded from.
SESSION_OVERHEAD = 4096
TURN_OVERHEAD = 3072
JSON_BYTES_PER_ID = 7
MAX_SEEN_BYTES = 4 * 2**20


@dataclass(eq=False)
class SessionCopy:
    id: str
    header: Header
    status: Status
    mark: bytes
    tree: Tree = field(default_factory=Tree)
    turn_bytes: int = 0
    seen: dict[Any, Any] = field(default_factory=dict)
    """Messages that have been decoded already, for the protocols' `Reader`."""
    seen_bytes: int = 0
    _draws: Iterator[int] = field(default_factory=count)

    @classmethod
    def from_whole(cls, session_id: str, tail: Tail) -> "SessionCopy":
        assert tail.header
        session = cls(session_id, decode_header(tail.header), tail.status, tail.mark)
        session.add_stored(tail.entries)
        return session

    @property
    def size(self) -> int:
        return SESSION_OVERHEAD + self.turn_bytes + self.seen_bytes + JSON_BYTES_PER_ID * self.tree.tokens

    def add_stored(self, entries: Iterable[bytes]) -> None:
        for entry in entries:
            self.add(decode_turn(entry), len(entry))

    def add(self, turn: Turn, stored_bytes: int) -> None:
        # Requests that run side by side can bring the same turn.
        if turn.id not in self.tree.turns:
            self.tree.add(turn)
            self.turn_bytes += stored_bytes + TURN_OVERHEAD

    def note_seen(self, new_bytes: int) -> None:
        self.seen_bytes += new_bytes
        if self.seen_bytes > MAX_SEEN_BYTES:
            self.seen, self.seen_bytes = {}, 0

    def next_seed(self) -> int | None:
        """One seed for all of a group would make its episodes equal, so each request gets its own."""
        if (seed := self.header.options.sampling.seed) is None:
            return None
        return int.from_bytes(digest((seed, self.id, len(self.tree.turns), next(self._draws)))[:4]) >> 1


class SessionCache:
    """Keeps the copies that were used last, up to a number of bytes."""

    def __init__(self, store: Store, max_bytes: int) -> None:
        self._store = store
        self._max_bytes = max_bytes
        self._copies: OrderedDict[str, tuple[SessionCopy, int]] = OrderedDict()
        self.bytes = 0

    async def open(self, session_id: str) -> SessionCopy:
        """The session as the store has it now, in one round trip."""
        session, _ = self._copies.get(session_id, (None, 0))
        tail = await self._store.read(session_id, session.mark if session else b"")
        if session is None or tail.header is not None:
            session = SessionCopy.from_whole(session_id, tail)
        else:
            session.add_stored(tail.entries)
            session.status, session.mark = tail.status, tail.mark
        self.keep(session)
        return session

    async def commit(self, session: SessionCopy, turn: Turn) -> None:
        entry = Entry(
            id=turn.id,
            parent_id=turn.parent_id,
            data=encode_turn(turn),
            context_tokens=len(turn.context) // ID_BYTES,
            sampled_tokens=len(turn.sampled) // ID_BYTES,
        )
        try:
            mark, between = await self._store.append(session.id, session.header.api_key, session.mark, entry)
        except HistoryLost:
            self.forget(session.id)
            raise
        session.add_stored(between)
        session.add(turn, len(entry.data))
        session.mark = mark
        self.keep(session)

    def keep(self, session: SessionCopy) -> None:
        self.forget(session.id)
        if session.status == "active" and (size := session.size) <= self._max_bytes:
            self._copies[session.id] = session, size
            self.bytes += size
        while self.bytes > self._max_bytes:
            self.forget(next(iter(self._copies)))

    def forget(self, session_id: str) -> None:
        self.bytes -= self._copies.pop(session_id, (None, 0))[1]
