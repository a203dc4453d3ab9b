"""The life of a session, as its owner sees it."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import quote
from uuid import uuid4

from msgspec import structs

from client_sdk.calling import uninterrupted
from client_sdk.control import MSGPACK, Control
from client_sdk.errors import GatewayRefusal, RolloutError
from client_sdk.records import SCHEMA_VERSION, Session, SessionOptions, SessionRows

CLEANUP_RETRY_SECONDS = 3.0
CLEANUP_SECONDS = 30.0

logger = logging.getLogger(__name__)


def path_of(session: Session | str) -> str:
    return "/sessions/" + quote(session if isinstance(session, str) else session.session_id, safe="")


@asynccontextmanager
async def opened(control: Control, options: SessionOptions) -> AsyncIterator[Session]:
    """Deletes the session however the block ends. The id is chosen here, so a create can be repeated."""
    session_id = options.session_id or uuid4().hex
    body = structs.replace(options, session_id=session_id)
    creating = asyncio.create_task(control.read(Session, "POST", "/sessions", body=body))
    try:
        yield await asyncio.shield(creating)
    finally:
        await uninterrupted(_discard(control, session_id, creating, id_is_ours=options.session_id is None))


async def rows_of(control: Control, session: Session | str) -> SessionRows:
    rows = await control.read(SessionRows, "POST", f"{path_of(session)}/finalize", accept=MSGPACK)
    if rows.schema_version > SCHEMA_VERSION:
        raise GatewayRefusal(f"The gateway sends rows of version {rows.schema_version}. Upgrade this SDK.")
    return rows


async def _discard(
    control: Control, session_id: str, creating: asyncio.Task[Session], id_is_ours: bool
) -> None:
    # A delete that overtook its create would leave the session behind.
    await asyncio.wait([creating], timeout=CLEANUP_RETRY_SECONDS)
    created = not creating.cancel() and not creating.cancelled() and creating.exception() is None
    if not created and not id_is_ours:
        return  # An id that the caller chose may be that of somebody else's session.
    try:
        async with asyncio.timeout(CLEANUP_SECONDS):
            await control.send(
                "DELETE", path_of(session_id), patience=CLEANUP_RETRY_SECONDS if created else 0
            )
    except (RolloutError, TimeoutError) as error:
        if created:
            logger.warning("Session %s was not deleted, and is left to expire: %r", session_id, error)
