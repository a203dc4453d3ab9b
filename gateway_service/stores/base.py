"""What the gateway asks of a store. To a store, headers and turns are bytes."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from client_sdk.records import Status
from gateway_service.errors import StoreUnavailable

# A commit brings back no more entries than this, since many commits at once would each bring the same.
MAX_BETWEEN = 2
# A small entry can be slow to decode too, where it builds on a long history.
MAX_PAGE_ENTRIES = 64
KEPT_PUSHES = 256


class Entry(Struct, frozen=True, kw_only=True):
    id: str
    parent_id: str | None
    data: bytes
    context_tokens: int
    sampled_tokens: int
    limit: int | None = None
    """It is refused if the log has so many entries that came with a limit."""
    blobs: Mapping[str, bytes] = {}
    """By digest. They are stored with it, beside the log, and reading the log leaves them there."""


class Tail(Struct, frozen=True):
    """The log past a head.

    A log head names one session's log up to some entry. Where the store does not know the head (the session
    was made anew, or the store has lost writes), it gives the whole log, and the header with it.
    """

    status: Status
    log_head: bytes
    header: bytes | None
    entries: Sequence[bytes]
    has_incidents: bool
    has_more: bool = False
    """The log goes on past `log_head`."""


class Counts(Struct, frozen=True):
    status: Status
    header: bytes
    turns: int
    context_tokens: int
    sampled_tokens: int
    forks: int
    incidents: int = 0


class HistoryLost(StoreUnavailable):
    def __init__(self) -> None:
        super().__init__("The store has lost earlier turns of this session. Send the request again.")


class Store(Protocol):
    """Calls on a session that is not there raise `UnknownSession`; a store that is away, `Unavailable`."""

    async def create(self, session_id: str, secret: str, header: bytes, ttl_seconds: int) -> bool:
        """Whether the id was free. `secret` tells this session from a later one with its id."""

    async def read(
        self,
        session_id: str,
        log_head: bytes,
        keys: Sequence[str] | None = None,
        page_bytes: int | None = None,
    ) -> Tail:
        """Counts as activity. If `keys` are given and none is the secret, it only raises `WrongKey`.

        With `page_bytes`, it stops after the entry with which it reaches those, or `MAX_PAGE_ENTRIES`.
        """

    async def status(self, session_id: str, keys: Sequence[str] | None = None) -> Status:
        """A read that gives nothing else."""

    async def append(
        self, session_id: str, secret: str, log_head: bytes, entry: Entry
    ) -> tuple[bytes, Sequence[bytes] | None]:
        """Stores an entry once, if the session is still open and the store has its log up to `log_head`.

        Gives the head of the log up to that entry, and the entries between the two heads. Those are None
        if there are more than `MAX_BETWEEN`.
        """

    async def blobs(self, session_id: str, digests: Sequence[str]) -> dict[str, bytes]: ...

    async def close(self, session_id: str, status: Status) -> Status:
        """Closes an open session, and gives the status that it had before."""

    async def delete(self, session_id: str) -> None:
        """Takes an unknown session for deleted."""

    async def counts(self, session_id: str) -> Counts: ...

    async def set_incidents(
        self, session_id: str, secret: str, incidents: Mapping[str, bytes], limit: int
    ) -> None:
        """Each replaces any other with its key, and an empty one removes it. New ones stop at `limit` in all.

        It works on a closed session, and on a store that is full.
        """

    async def incidents(self, session_id: str) -> Sequence[bytes]: ...

    async def add_receipts(self, session_id: str, turn_ids: Sequence[str]) -> None:
        """Passes over turns that it does not have. It works on a closed session, and on a full store."""

    async def receipts(self, session_id: str, turn_ids: Sequence[str]) -> set[str]:
        """Those of the turns that have one."""

    async def identity(self) -> str:
        """Changes when another server takes the store's place."""

    async def session_ids(self) -> set[str]: ...

    async def save_listing(self, name: str, text: bytes, ttl_seconds: int) -> None:
        """It takes the place of any other whose name has the same first character, so that listings which
        nobody reads to the end do not pile up. It works on a store that is full.
        """

    async def read_listing(self, name: str, offset: int, size: int, ttl_seconds: int) -> bytes:
        """Renews its time to live. One that is not there is empty."""

    async def delete_listing(self, name: str) -> None: ...

    async def workers(self) -> set[str]: ...

    async def add_worker(self, url: str) -> None: ...

    async def remove_worker(self, url: str) -> None: ...

    async def share_pushes(self, pushes: Mapping[str, float]) -> dict[str, float]:
        """Keeps the latest time of each label of weights, and gives the last `KEPT_PUSHES` of them."""

    async def ping(self) -> None:
        """Raises unless a turn could be stored."""
