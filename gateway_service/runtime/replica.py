"""A replica's copies of sessions. Turns never change, so a copy can be behind but never wrong."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import msgspec
from msgspec.structs import replace

from client_sdk.blobs import Blobs
from client_sdk.records import METADATA_KEY, Status
from gateway_service.errors import GatewayError, Unavailable, UnknownSession
from gateway_service.runtime.attempts import holds_key
from gateway_service.runtime.retention import Retention
from gateway_service.runtime.traces import Trace, Traces
from gateway_service.sessions.forks import Forks
from gateway_service.sessions.revisions import Reviser, decode_entry
from gateway_service.sessions.tree import Tree
from gateway_service.sessions.turns import Header, Turn, decode_header, encode_turn
from gateway_service.stores.base import Entry, Store, Tail

# What a copy takes in memory, beyond the bytes that it was decoded from.
SESSION_OVERHEAD = 4096
TURN_OVERHEAD = 3072
JSON_BYTES_PER_ID = 8
MAX_EPISODE_BYTES = 256
MAX_SEEN_BYTES = 16 * 2**20
# So much of a log is read and decoded at once, which takes a few milliseconds.
PAGE_BYTES = 2**20
# Up to this size a session has only whole turns, so that replicas which know no revisions can serve it.
UNREVISED_BYTES = 2**16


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
    expected: list[Turn] = field(default_factory=list)
    """Turns that the store is known to have taken, and that reading on should bring."""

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
        derived = self.seen_bytes + JSON_BYTES_PER_ID * self.tree.tokens + self.forks.size
        return SESSION_OVERHEAD + self.turn_bytes + derived

    @property
    def stores_revisions(self) -> bool:
        return self.header.takes_revisions and self.turn_bytes > UNREVISED_BYTES

    @cached_property
    def reviser(self) -> Reviser:
        """Any turn in the copy can be a base, since a commit is refused unless the store has all of them."""
        return Reviser(self.tree)

    @cached_property
    def forks(self) -> Forks:
        return Forks(self.tree)

    def add_stored(self, entries: Iterable[bytes]) -> None:
        for entry in entries:
            self.add(*decode_entry(self.tree, entry))

    def add(self, turn: Turn, stored_bytes: int) -> None:
        # A page that fails to decode half way is read again.
        if turn.id not in self.tree.turns:
            self.tree.add(turn)
            self.turn_bytes += stored_bytes + TURN_OVERHEAD

    def take_missing(self, count: int) -> list[Turn]:
        """Those of the first `count` expected turns that have not come. None of them is expected again."""
        due, self.expected = self.expected[:count], self.expected[count:]
        return [turn for turn in due if turn.id not in self.tree.turns]

    def note_seen(self, new_bytes: int) -> None:
        self.seen_bytes += new_bytes
        if self.seen_bytes > MAX_SEEN_BYTES:
            self.seen, self.seen_bytes = {}, 0


Admit = Callable[[Header, Status], None]


@dataclass
class _Line:
    """The requests that wait for one session. One at a time reads, for all who came before it began to."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    waiting: int = 0
    reads_begun: int = 0
    # The rest is of the last read that ended.
    read_number: int = 0
    session: SessionCopy | None = None
    status: Status = "active"
    has_more: bool = False
    failure: Unavailable | None = None

    def accepts(self, keys: Sequence[str] | None) -> bool:
        return keys is None or (self.session is not None and holds_key(keys, self.session.header.api_key))


class SessionCache:
    """Gives all of a session's requests one copy, also where there is no room to keep it after them."""

    def __init__(
        self,
        store: Store,
        max_bytes: int,
        idle_seconds: float = 600,
        on_lost: Callable[[str, Turn | Trace], None] = lambda session_id, turn: None,
    ) -> None:
        """`on_lost` is told of each turn that this replica knows and the store no longer does."""
        self._on_lost = on_lost
        self._store = store
        self._copies: WeakValueDictionary[str, SessionCopy] = WeakValueDictionary()
        self._retention = Retention(max_bytes, idle_seconds)
        self._traces = Traces(store)
        self._lines: dict[str, _Line] = {}

    @property
    def bytes(self) -> int:
        return self._retention.bytes

    async def open(self, session_id: str, admit: Admit, keys: Sequence[str] | None = None) -> SessionCopy:
        """The session as the store has it now. `admit` may refuse it before more than a page is read."""
        session = await self._catch_up(session_id, admit, keys)
        self._retention.note_request(session_id)
        self._offer(session)
        return session

    def ids(self) -> list[str]:
        return list({*self._copies, *self._traces.ids()})

    async def audit(self, session_id: str) -> None:
        """Sees whether the store still has all that this replica knows of."""
        for trace in await self._traces.lost(session_id):
            self._on_lost(session_id, trace)
        if session_id in self._copies:
            try:
                await self._catch_up(session_id)
            except UnknownSession:
                self.forget(session_id)

    async def commit(
        self, session: SessionCopy, turn: Turn, limit: int | None = None, blobs: Blobs | None = None
    ) -> None:
        """`blobs` are those that the turn names. No copy keeps them.

        The copy then has the log up to that turn, unless the store failed just after it took the turn.
        """
        new_blobs = {name: blob for name, blob in (blobs or {}).items() if name not in session.tree.blobs}
        if new_blobs:
            turn = replace(turn, blob_bytes=turn.blob_bytes + sum(map(len, new_blobs.values())))
        is_revised = session.stores_revisions
        entry = Entry(
            id=turn.id,
            parent_id=turn.parent_id,
            data=session.reviser.encode(turn) if is_revised else encode_turn(turn),
            context_tokens=turn.context_tokens,
            sampled_tokens=turn.sampled_tokens,
            limit=limit,
            blobs=new_blobs,
        )
        secret, known_head = session.header.api_key, session.log_head
        log_head, between = await self._store.append(session.id, secret, known_head, entry)
        current = self._copies.setdefault(session.id, session)
        if current.header.api_key != secret:
            return
        # A read that is under way goes on from the copy as it was, so nothing else may add to it.
        if between is not None and current.log_head == known_head and session.id not in self._lines:
            current.add_stored(between)
            if is_revised:
                current.add_stored([entry.data])
            else:
                current.add(turn, len(entry.data))
            current.log_head = log_head
        elif turn.id not in current.tree.turns:
            current.expected.append(turn)
        self._offer(current)
        if session.id not in self._retention:
            self._traces.add(session.id, Trace(turn.id, turn.request, turn.began_at, secret, log_head))
        if turn.id not in current.tree.turns:
            # The turn is stored, so its reply is due whatever becomes of this read.
            with suppress(GatewayError):
                await self._catch_up(session.id)

    def forget(self, session_id: str) -> None:
        self._copies.pop(session_id, None)
        self._retention.forget(session_id)
        self._traces.forget(session_id)

    def _offer(self, session: SessionCopy) -> None:
        self._retention.offer(session.id, session, session.size)

    async def _catch_up(
        self, session_id: str, admit: Admit = lambda header, status: None, keys: Sequence[str] | None = None
    ) -> SessionCopy:
        with self._line_for(session_id) as line:
            earlier_reads = line.reads_begun
            if line.waiting > 1 and not line.accepts(keys):
                # A wrong key is refused here, where it keeps nobody waiting.
                await self._store.status(session_id, keys)
            async with line.lock:
                if line.read_number > earlier_reads and line.failure:
                    raise line.failure
                if line.read_number <= earlier_reads or not line.accepts(keys):
                    await self._read_page(session_id, line, keys)
                while True:
                    assert line.session
                    admit(line.session.header, line.status)
                    if not line.has_more:
                        return line.session
                    # The memory store never waits, and other sessions' turns go on between the pages.
                    await asyncio.sleep(0)
                    await self._read_page(session_id, line, keys)

    @contextmanager
    def _line_for(self, session_id: str) -> Iterator[_Line]:
        if (line := self._lines.get(session_id)) is None:
            line = self._lines[session_id] = _Line(session=self._copies.get(session_id))
        line.waiting += 1
        try:
            yield line
        finally:
            line.waiting -= 1
            if not line.waiting:
                del self._lines[session_id]
                # Its traceback leads back to the line, which would hold the copy until a collection.
                line.failure = None

    async def _read_page(self, session_id: str, line: _Line, keys: Sequence[str] | None) -> None:
        session = self._copies.get(session_id)
        # A turn that is expected from here on may be later than what is read.
        due = len(session.expected) if session else 0
        line.reads_begun += 1
        try:
            tail = await self._store.read(session_id, session.log_head if session else b"", keys, PAGE_BYTES)
        except Unavailable as error:
            line.read_number, line.failure = line.reads_begun, error
            raise
        if tail.header is None:
            assert session
            session.add_stored(tail.entries)
            session.log_head = tail.log_head
        else:
            former, session = self._copies.get(session_id), SessionCopy.from_whole(session_id, tail)
            self._copies[session_id] = session
            if former and former.header.api_key == session.header.api_key:
                session.expected = [*former.tree.turns.values(), *former.expected]
                due += len(former.tree.turns)
        if not tail.has_more:
            for turn in session.take_missing(due):
                self._on_lost(session_id, turn)
        session.has_incidents = tail.has_incidents
        line.read_number, line.failure = line.reads_begun, None
        line.session, line.status, line.has_more = session, tail.status, tail.has_more
        if session_id in self._retention and (tail.entries or tail.header):
            self._offer(session)
