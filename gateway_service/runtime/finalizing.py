"""Takes a session's rows from the store."""

from collections.abc import Sequence

from client_sdk.records import BEYOND_TEXT_SCHEMA_VERSION, SCHEMA_VERSION, PackedRow, SessionRows
from gateway_service.runtime.control import close
from gateway_service.runtime.gateway import Gateway
from gateway_service.runtime.replica import SessionCopy
from gateway_service.sessions.incidents import Incidents, decode_incident
from gateway_service.sessions.leaves import asked_again, sort_leaves
from gateway_service.sessions.rows import build_rows

LARGE_ROWS_TOKENS = 200_000
LARGE_SESSION_BYTES = 4 * 2**20


async def finalize(gateway: Gateway, session_id: str, final_turn: str | None = None) -> SessionRows:
    first_time = await close(gateway, session_id, "finalized")
    await gateway.watch.settle(session_id)
    gateway.sessions.forget(session_id)
    result = await rows(gateway, session_id, final_turn)
    if first_time:
        for reason, count in result.dropped.items():
            gateway.metrics.dropped_tokens.labels(reason).inc(count)
    return result


async def rows(gateway: Gateway, session_id: str, final_turn: str | None = None) -> SessionRows:
    """From the store, never from a copy: what is trained on does not depend on which replica is asked."""
    stored = await gateway.store.incidents(session_id)
    tail = await gateway.store.read(session_id, b"")
    large = sum(map(len, tail.entries)) > LARGE_SESSION_BYTES
    session = await gateway.compute(lambda: SessionCopy.from_whole(session_id, tail), large=large)
    large = large or session.tree.row_tokens > LARGE_ROWS_TOKENS
    unsent = await gateway.receipts.missing(session_id, asked_again(session.tree))
    result = await gateway.compute(lambda: _rows_of(session, stored, unsent, final_turn), large=large)
    if session.tree.blobs:
        result.blobs = await gateway.store.blobs(session_id, sorted(session.tree.blobs))
    return result


def _rows_of(
    session: SessionCopy, stored_incidents: Sequence[bytes], unsent: set[str], final_turn: str | None
) -> SessionRows:
    tree, header = session.tree, session.header
    incidents = Incidents(tree, header.options, list(map(decode_incident, stored_incidents)))
    standing = incidents.standing()
    if final_turn and header.turn_id_tag in final_turn and incidents.is_lost(final_turn):
        standing.setdefault("store", 1)
    leaves = sort_leaves(tree, header.options, incidents.replaced_turns() | unsent, final_turn)
    built, dropped = build_rows(tree, leaves.kinds)
    return SessionRows(
        BEYOND_TEXT_SCHEMA_VERSION if any(map(_is_beyond_text, built)) else SCHEMA_VERSION,
        session.id,
        header.model,
        built,
        dropped,
        standing,
        incidents.limit(),
        leaves.main_guessed,
    )


def _is_beyond_text(row: PackedRow) -> bool:
    return bool(row.columns or row.images or row.routed_experts or row.stray_placeholder)
