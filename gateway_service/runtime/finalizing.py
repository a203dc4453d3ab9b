"""Takes a session's rows from the store, once the replica has room for them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

from client_sdk.records import KINDS, UNSELECTED, Select
from client_sdk.rows.tree import TREE_SCHEMA_VERSION, RowTree, TurnOutline
from gateway_service.core.notes import Note
from gateway_service.core.tokens import ID_BYTES
from gateway_service.runtime.control import close
from gateway_service.runtime.gateway import Gateway
from gateway_service.runtime.replica import PAGE_BYTES, SessionCopy
from gateway_service.runtime.room import SMALL_BYTES
from gateway_service.sessions.agents import is_trained, sampling_of
from gateway_service.sessions.incidents import Incidents, decode_incident
from gateway_service.sessions.leaves import asked_again, sort_leaves
from gateway_service.sessions.packing import Packing
from gateway_service.sessions.rows import share_out
from gateway_service.sessions.tree import Tree
from gateway_service.sessions.turns import decode_header
from gateway_service.stores.base import Counts, Store

LARGE_ROWS_TOKENS = 200_000
LARGE_SESSION_BYTES = 4 * 2**20
BLOB_BATCH_BYTES = 2**20

# What a session takes in memory while its rows are sent.
BYTES_A_SESSION = 2**16
BYTES_A_TURN = 2**13
BYTES_A_CONTEXT_TOKEN = 32
BYTES_A_SAMPLED_TOKEN = 64
BYTES_A_ROW_TOKEN = 16
COPIES = 4
"""Of stored bytes: as they arrive, as they are read, decoded, and encoded again."""


class Outcome(NamedTuple):
    tree: RowTree
    """Without its blobs, which stay in the store until they are sent."""
    blob_batches: list[list[str]]
    """Their digests, as many at a time as there is room for."""
    is_large: bool


@asynccontextmanager
async def finalize(
    gateway: Gateway, session_id: str, final_turn: str | None = None, select: Select = "all"
) -> AsyncIterator[Outcome]:
    first_time = await close(gateway, session_id, "finalized")
    await gateway.watch.settle(session_id)
    gateway.sessions.forget(session_id)
    async with rows(gateway, session_id, final_turn, select) as outcome:
        for reason, count in outcome.tree.dropped.items():
            if first_time and reason != UNSELECTED:
                gateway.metrics.dropped_tokens.labels(reason).inc(count)
        yield outcome


@asynccontextmanager
async def rows(
    gateway: Gateway, session_id: str, final_turn: str | None = None, select: Select = "all"
) -> AsyncIterator[Outcome]:
    """From the store, never from a copy: what is trained on does not depend on which replica is asked."""
    counts = await gateway.store.counts(session_id)
    size = _size_by_counts(counts) + COPIES * _most_mask_bytes(counts)
    while True:
        async with gateway.room.taken(size) as resize:
            found = await _read(gateway, session_id, counts, resize, final_turn, select)
            if isinstance(found, Outcome):
                yield found
                return
        size = found


async def _read(
    gateway: Gateway,
    session_id: str,
    counts: Counts,
    resize: Callable[[int], bool],
    final_turn: str | None,
    select: Select,
) -> Outcome | int:
    """Or its size, if the session turns out to need more room than is to be had now."""
    stored = await gateway.store.incidents(session_id)
    session, log_bytes = await _whole_log(gateway.store, session_id)
    tree = session.tree
    largest_blob = max((turn.blob_bytes for turn in tree.turns.values()), default=0)
    batch_bytes = min(tree.blob_bytes, BLOB_BATCH_BYTES + largest_blob)
    if not resize(size := max(_size_by_counts(counts), COPIES * log_bytes) + COPIES * batch_bytes):
        return size
    large = log_bytes > LARGE_SESSION_BYTES or tree.row_tokens > LARGE_ROWS_TOKENS
    unsent = await gateway.receipts.missing(session_id, asked_again(tree))
    packed = await gateway.compute(lambda: _packed(session, stored, unsent, final_turn, select), large=large)
    return Outcome(packed, _blob_batches(tree, packed), large)


async def _whole_log(store: Store, session_id: str) -> tuple[SessionCopy, int]:
    """And its stored bytes. In pages, since Redis and the event loop serve nobody else during one."""
    log_head, log_bytes = b"", 0
    while True:
        tail = await store.read(session_id, log_head, page_bytes=PAGE_BYTES)
        if tail.header:
            session, log_bytes = SessionCopy.from_whole(session_id, tail), 0
        else:
            session.add_stored(tail.entries)
        log_head, log_bytes = tail.log_head, log_bytes + sum(map(len, tail.entries))
        if not tail.has_more:
            return session, log_bytes
        await asyncio.sleep(0)


def _size_by_counts(counts: Counts) -> int:
    tokens = counts.context_tokens + counts.sampled_tokens
    # Rows go out a few at a time. But so many of them take long, and must not fill the lane of small jobs.
    in_rows = min(BYTES_A_ROW_TOKEN * tokens * (counts.forks + 1), SMALL_BYTES)
    in_turns = BYTES_A_CONTEXT_TOKEN * counts.context_tokens + BYTES_A_SAMPLED_TOKEN * counts.sampled_tokens
    return BYTES_A_SESSION + BYTES_A_TURN * counts.turns + in_turns + in_rows


def _most_mask_bytes(counts: Counts) -> int:
    """Sampling masks are in the log, and can be far larger than its ids."""
    options = decode_header(counts.header).options
    if "sampling_mask" not in options.record:
        return 0
    top_k = max(sampling_of(options, agent).top_k or 1 for agent in options.agents or [None])
    return counts.sampled_tokens * max(top_k, 1) * ID_BYTES


def _packed(
    session: SessionCopy,
    stored_incidents: Sequence[bytes],
    unsent: set[str],
    final_turn: str | None,
    select: Select,
) -> RowTree:
    tree, header = session.tree, session.header
    incidents = Incidents(tree, header.options, list(map(decode_incident, stored_incidents)))
    standing = incidents.standing()
    if final_turn and header.turn_id_tag in final_turn and incidents.is_lost(final_turn):
        standing.setdefault("store", 1)
    leaves = sort_leaves(tree, header.options, incidents.replaced_turns() | unsent, final_turn)
    shares, dropped = share_out(tree, leaves.kinds, KINDS[select])
    packing = Packing(tree, shares)
    unselected = [
        TurnOutline(
            turn.id,
            turn.agent,
            not is_trained(header.options, turn.agent),
            turn.began_at,
            turn.seconds,
            Note.WAITED_FOR_ENGINE in turn.notes,
        )
        for turn in tree.turns.values()
        if turn.id not in packing.places
    ]
    return RowTree(
        schema_version=TREE_SCHEMA_VERSION,
        session_id=session.id,
        model=header.model,
        turns=packing.turns,
        leaves=packing.leaves,
        messages=packing.messages,
        tools=packing.tools,
        unselected_turns=unselected,
        dropped=dropped,
        incidents=standing,
        limit=incidents.limit(),
        main_guessed=leaves.main_guessed,
    )


def _blob_batches(tree: Tree, packed: RowTree) -> list[list[str]]:
    """The log has no blob's size, but that of all which a turn was the first to name."""
    wanted = {digest for turn in packed.turns for digest in turn.blobs()}
    batches: list[list[str]] = []
    size = BLOB_BATCH_BYTES
    for turn in tree.turns.values():
        if digests := [digest for digest in dict.fromkeys(turn.blobs()) if digest in wanted]:
            wanted.difference_update(digests)
            if size >= BLOB_BATCH_BYTES:
                batches.append([])
                size = 0
            batches[-1] += digests
            size += turn.blob_bytes
    return batches
