"""The life of a session, as its owner sees it."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import quote
from uuid import uuid4

from msgspec import Struct, structs

from client_sdk.calling import uninterrupted
from client_sdk.errors import RolloutError
from client_sdk.labels import FIRST_LABEL, counts_lower
from client_sdk.records import Select, Session, SessionOptions
from client_sdk.result import require_name
from client_sdk.running.control import MSGPACK, Control
from client_sdk.running.finalized import Finalized, read_finalized
from client_sdk.running.references import final_turn_mistake

CLEANUP_RETRY_SECONDS = 3.0
CLEANUP_SECONDS = 30.0
NO_ROWS = ("session_not_found", "session_closed")

logger = logging.getLogger(__name__)


def path_of(session: Session | str) -> str:
    return "/sessions/" + quote(_id_of(session), safe="")


class _Weights(Struct):
    weight_version: str | None


async def latest_weights(control: Control) -> str | None:
    return (await control.read(_Weights, "GET", "/weights", patience=0)).weight_version


class Sessions:
    """Those of one client. It deletes each when its block ends, unless that would lose rows."""

    def __init__(self, control: Control) -> None:
        self.control = control
        self.has_created = False
        self._finalize_failed: set[str] = set()
        self._checked_label: str | None = None

    async def warn_unless_engines_have(self, label: str | None) -> None:
        """Turns may wait minutes for their weights, so a mistyped label would look like a hang."""
        if label is None or label in (FIRST_LABEL, self._checked_label):
            return
        self._checked_label = label
        with suppress(RolloutError):
            latest = await latest_weights(self.control)
            if latest not in (None, label) and not counts_lower(label, str(latest)):
                logger.warning(
                    "Episodes expect the weights %r, and the engines last had %r. Unless those are later, "
                    "turns wait for a push or fail.",
                    label,
                    latest,
                )

    @asynccontextmanager
    async def opened(self, options: SessionOptions, patience: float | None = None) -> AsyncIterator[Session]:
        """The id is chosen here, so a create can be repeated."""
        session_id = options.session_id or uuid4().hex
        body = structs.replace(options, session_id=session_id)
        creating = asyncio.create_task(
            self.control.read(Session, "POST", "/sessions", body=body, patience=patience)
        )
        try:
            session = await asyncio.shield(creating)
            self.has_created = True
            yield session
        finally:
            if session_id in self._finalize_failed:
                self._finalize_failed.remove(session_id)
                logger.warning("Session %s is kept until it expires: finalize it for its rows.", session_id)
            else:
                id_is_ours = options.session_id is None
                await uninterrupted(_discard(self.control, session_id, creating, id_is_ours))

    async def rows_of(self, session: Session | str, select: Select, final_turn: str | None) -> Finalized:
        self._finalize_failed.discard(_id_of(session))
        try:
            return await _finalize(self.control, session, select, final_turn)
        except RolloutError as error:
            if getattr(error, "code", None) not in NO_ROWS:
                self._finalize_failed.add(_id_of(session))
            raise

    async def answering_rows(
        self, session: Session | str, select: Select, final_turn: str | None
    ) -> Finalized:
        """Raises, and keeps the session, unless the main row holds `final_turn`."""
        if final_turn is None:
            return await self.rows_of(session, select, None)
        try:
            rows = await self.rows_of(session, select, require_name(final_turn, "final_turn"))
            if mistake := final_turn_mistake(rows, final_turn):
                raise ValueError(mistake)
        except (TypeError, ValueError):
            self._finalize_failed.add(_id_of(session))
            raise
        return rows


def _id_of(session: Session | str) -> str:
    return session if isinstance(session, str) else session.session_id


async def _finalize(
    control: Control, session: Session | str, select: Select, final_turn: str | None
) -> Finalized:
    params = {"form": "tree", "select": select} | ({} if final_turn is None else {"final_turn": final_turn})
    answer = await control.send("POST", f"{path_of(session)}/finalize", params=params, accept=MSGPACK)
    return read_finalized(answer, select)


async def _discard(
    control: Control, session_id: str, creating: asyncio.Task[Session], id_is_ours: bool
) -> None:
    # A delete that overtook its create would leave the session behind.
    await asyncio.wait([creating], timeout=CLEANUP_RETRY_SECONDS)
    created = not creating.cancel() and not creating.cancelled() and creating.exception() is None
    if not created and not id_is_ours:
        return  # An id that the caller chose may be that of somebody else's session.
    patience = CLEANUP_RETRY_SECONDS if created else 0
    try:
        async with asyncio.timeout(CLEANUP_SECONDS):
            await control.send("DELETE", path_of(session_id), patience=patience)
    except (RolloutError, TimeoutError) as error:
        if created:
            logger.warning("Session %s was not deleted, and is left to expire: %r", session_id, error)
