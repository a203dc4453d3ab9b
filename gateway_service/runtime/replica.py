"""A replica's copies of sessions. Turns never change, so a copy can be behind but never wrong."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, takewhile
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from client_sdk.blobs import Blobs
from client_sdk.records import METADATA_KEY, Status
from gateway_service.errors import UnknownSession
from gateway_service.sessions.tree import Tree
from gateway_service.sessions.turns import Header, Turn, decode_header, decode_turn, encode_turn
from gateway_service.stores.base import Entry, HistoryLost, Store, Tail

# What a copy takes in memory, beyond the bytes that it was decoded from.
SESSION_OVERHEAD = 4096
TURN_OVERHEAD = 3072
JSON_BYTES_PER_ID = 8
MAX_EPISODE_BYTES = 256
MAX_SEEN_BYTES = 16 * 2**20


@dataclass(eq=False)
class SessionCopy:
    id: str
    header: Header
    log_head: bytes
    tree: Tree = field(default_factory=Tree)
    turn_bytes: int = 0
    seen: dict[Any, Any] = field(default_factory=dict)
    """Messages that have been decoded already, for the protocols' `Reader`."""
    seen_bytes: int = 0
    has_incidents: bool = False
    """In the store, when it was last opened."""

    @classmethod
    def from_whole(cls, session_id: str, tail: Tail) -> "SessionCopy":
        assert tail.header
        session = cls(session_id, decode_header(tail.header), tail.log_head)
        session.add_stored(tail.entries)
        return session

    @cached_property
    def turn_id_tag(self) -> str:
        return self.header.turn_id_tag

    @cached_property
    def episode(self) -> object:
        """Its run, sample and repeat, for the log. A caller can put anything there, of any size."""
        place = self.header.options.metadata.get(METADATA_KEY)
        return place if len(msgspec.json.encode(place)) <= MAX_EPISODE_BYTES else None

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


class _Kept(NamedTuple):
    session: SessionCopy
    size: int
    until: float


class SessionCache:
    """Keeps the copies that were used last, up to a number of bytes.

    Idle ones go too, since only one replica hears of a session's end.
    """

    def __init__(
        self,
        store: Store,
        max_bytes: int,
        idle_seconds: float = 600,
        on_lost: Callable[[str, Turn], None] = lambda session_id, turn: None,
    ) -> None:
        """`on_lost` is told of each turn that a copy has and the store no longer does."""
        self._on_lost = on_lost
        self._store = store
        self._max_bytes, self._idle_seconds = max_bytes, idle_seconds
        self._copies: OrderedDict[str, _Kept] = OrderedDict()
        self._next_sweep: asyncio.TimerHandle | None = None
        self.bytes = 0

    async def open(
        self, session_id: str, admit: Callable[[Header, Status], None], keys: Sequence[str] | None = None
    ) -> SessionCopy:
        """The session as the store has it now. `admit` may refuse it before its turns are decoded."""
        kept = self._copies.get(session_id)
        # A turn that joins the copy from here on may be later than what is read.
        known_turns = len(kept.session.tree.turns) if kept else 0
        tail = await self._store.read(session_id, kept.session.log_head if kept else b"", keys)
        if tail.header is not None:
            admit(decode_header(tail.header), tail.status)
            session = SessionCopy.from_whole(session_id, tail)
            if kept and kept.session.header.api_key == session.header.api_key:
                for turn in islice(kept.session.tree.turns.values(), known_turns):
                    if turn.id not in session.tree.turns:
                        self._on_lost(session_id, turn)
        else:
            assert kept
            session = kept.session
            admit(session.header, tail.status)
            session.add_stored(tail.entries)
            session.log_head = tail.log_head
        session.has_incidents = tail.has_incidents
        self._keep(session)
        return session

    def ids(self) -> list[str]:
        return list(self._copies)

    async def audit(self, session_id: str) -> None:
        """Sees whether the store still has all that the copy has."""
        if session_id in self._copies:
            try:
                await self.open(session_id, lambda header, status: None)
            except UnknownSession:
                self.forget(session_id)

    async def commit(
        self, session: SessionCopy, turn: Turn, limit: int | None = None, blobs: Blobs | None = None
    ) -> None:
        """`blobs` are those that the turn names. No copy keeps them."""
        new_blobs = {name: blob for name, blob in (blobs or {}).items() if name not in session.tree.blobs}
        if new_blobs:
            turn = replace(turn, blob_bytes=turn.blob_bytes + sum(map(len, new_blobs.values())))
        entry = Entry(
            id=turn.id,
            parent_id=turn.parent_id,
            data=encode_turn(turn),
            context_tokens=turn.context_tokens,
            sampled_tokens=turn.sampled_tokens,
            limit=limit,
            blobs=new_blobs,
        )
        try:
            log_head, between = await self._store.append(
                session.id, session.header.api_key, session.log_head, entry
            )
        except HistoryLost:
            # The next read then gives the whole log, which shows what is missing.
            session.log_head = b""
            raise
        session.add_stored(between)
        session.add(turn, len(entry.data))
        session.log_head = log_head
        self._keep(session)

    def forget(self, session_id: str) -> None:
        if kept := self._copies.pop(session_id, None):
            self.bytes -= kept.size

    def _keep(self, session: SessionCopy) -> None:
        self.forget(session.id)
        if (size := session.size) <= self._max_bytes:
            self._copies[session.id] = _Kept(session, size, time.monotonic() + self._idle_seconds)
            self.bytes += size
        while self.bytes > self._max_bytes:
            self.forget(next(iter(self._copies)))
        if self._next_sweep is None:
            self._sweep()

    def _sweep(self) -> None:
        now, self._next_sweep = time.monotonic(), None
        for kept in list(takewhile(lambda kept: kept.until <= now, self._copies.values())):
            self.forget(kept.session.id)
        if self._copies:
            self._next_sweep = asyncio.get_running_loop().call_later(self._idle_seconds / 10, self._sweep)
