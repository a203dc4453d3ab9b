"""The last turns of sessions whose copies found no room, so that a failover cannot lose them unseen."""

from collections import OrderedDict
from contextlib import suppress
from typing import NamedTuple

from gateway_service.errors import UnknownSession, WrongKey
from gateway_service.stores.base import Store

MAX_SESSIONS = 4096
TURNS_A_SESSION = 8


class Trace(NamedTuple):
    id: str
    request: bytes
    began_at: float | None
    secret: str
    log_head: bytes
    """Of the log up to this turn."""


class Traces:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._of_session: OrderedDict[str, list[Trace]] = OrderedDict()

    def ids(self) -> list[str]:
        return list(self._of_session)

    def add(self, session_id: str, trace: Trace) -> None:
        self._of_session[session_id] = [*self._of_session.pop(session_id, []), trace][-TURNS_A_SESSION:]
        if len(self._of_session) > MAX_SESSIONS:
            self._of_session.popitem(last=False)

    def forget(self, session_id: str) -> None:
        self._of_session.pop(session_id, None)

    async def lost(self, session_id: str) -> list[Trace]:
        lost = []
        for trace in self._of_session.get(session_id, ()):
            with suppress(UnknownSession, WrongKey):
                tail = await self._store.read(session_id, trace.log_head, [trace.secret], page_bytes=1)
                # The store begins anew for a head that it does not know.
                if tail.header:
                    lost.append(trace)
        return lost
