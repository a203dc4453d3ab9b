"""Sends a session's rows piece by piece, so that no answer is ever in memory as a whole."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing
from functools import partial
from typing import Any, Literal, NamedTuple

import msgspec
import structlog
from msgspec import structs
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from client_sdk.blobs import Blobs
from client_sdk.records import BEYOND_TEXT_SCHEMA_VERSION, SCHEMA_VERSION, SessionRows
from client_sdk.rows.building import Row, rows_in
from client_sdk.rows.tree import RowTree
from gateway_service.http.exchange import JSON, Refusal, gateway_of, report
from gateway_service.protocols.registry import DEFAULT_PROTOCOL
from gateway_service.runtime.draining import PIECE_BYTES, STALL_SECONDS
from gateway_service.runtime.finalizing import LARGE_SESSION_BYTES, Outcome
from gateway_service.runtime.gateway import Gateway

log = structlog.get_logger()

Form = Literal["rows", "tree"]

RARE_FIELDS = ("columns", "images", "routed_experts", "stray_placeholder")
ENCODED_AT_ONCE = 2**20


class Syntax(NamedTuple):
    media_type: str
    encode: Callable[[Any], bytes]
    encode_row: Callable[[Row], bytes]
    open_map: Callable[[int], bytes]
    open_list: Callable[[int], bytes]
    close_map: bytes = b""
    close_list: bytes = b""
    comma: bytes = b""
    colon: bytes = b""

    def key(self, name: str, *, first: bool) -> bytes:
        return (b"" if first else self.comma) + self.encode(name) + self.colon


def _row_as_json(row: Row) -> bytes:
    packed = row.packed()
    fields = structs.asdict(packed) | packed.arrays()
    return msgspec.json.encode({name: one for name, one in fields.items() if one or name not in RARE_FIELDS})


AS_JSON = Syntax(
    JSON, msgspec.json.encode, _row_as_json, lambda _: b"{", lambda _: b"[", b"}", b"]", b",", b":"
)
AS_MSGPACK = Syntax(
    "application/msgpack",
    msgspec.msgpack.encode,
    lambda row: msgspec.msgpack.encode(row.packed()),
    open_map=lambda count: b"\xdf" + count.to_bytes(4),
    open_list=lambda count: b"\xdd" + count.to_bytes(4),
)


class RowsAnswer(Response):
    """What fails once the answer has begun cuts it off, so that no client takes it for whole."""

    def __init__(self, request: Request, opening: AbstractAsyncContextManager[Outcome], form: Form) -> None:
        self._request, self._opening, self._form = request, opening, form
        self._syntax = AS_MSGPACK if "msgpack" in request.headers.get("accept", "") else AS_JSON

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with AsyncExitStack() as stack:
            try:
                outcome = await stack.enter_async_context(self._opening)
            except Exception as error:
                return await Refusal(self._request, DEFAULT_PROTOCOL, error)(scope, receive, send)
            pieces = _pieces(gateway_of(self._request), outcome, self._form, self._syntax)
            try:
                await self._send(await stack.enter_async_context(aclosing(pieces)), outcome, send)
            except TimeoutError:
                log.warning("rows_not_read", session_id=outcome.tree.session_id)
            except Exception as error:
                report(self._request, error)

    async def _send(self, pieces: AsyncIterator[bytes], outcome: Outcome, send: Send) -> None:
        piece, headers = await anext(pieces), [(b"content-type", self._syntax.media_type.encode())]
        if len(piece) < ENCODED_AT_ONCE and not outcome.blob_batches:
            # That is all of it, and not every proxy passes chunks on.
            headers.append((b"content-length", b"%d" % len(piece)))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while piece:
            if await self._request.is_disconnected():
                return
            for start in range(0, len(piece), PIECE_BYTES):
                body = piece[start : start + PIECE_BYTES]
                await self._deliver({"type": "http.response.body", "body": body, "more_body": True}, send)
            piece = await anext(pieces, b"")
        await self._deliver({"type": "http.response.body", "body": b""}, send)

    async def _deliver(self, message: Message, send: Send) -> None:
        """A client may pause, as a trainer does for its step, but not keep its room from those who wait."""
        sending = asyncio.ensure_future(send(message))
        try:
            while not (await asyncio.wait([sending], timeout=STALL_SECONDS))[0]:
                if gateway_of(self._request).room.is_awaited:
                    raise TimeoutError
            sending.result()
        finally:
            sending.cancel()


async def _pieces(gateway: Gateway, outcome: Outcome, form: Form, syntax: Syntax) -> AsyncGenerator[bytes]:
    blob_count = sum(map(len, outcome.blob_batches))
    parts = _up_to_blobs(outcome.tree, form, syntax, blob_count)
    while piece := await gateway.compute(partial(_next_piece, parts), large=outcome.is_large):
        yield piece
    for index, digests in enumerate(outcome.blob_batches):
        blobs = await gateway.store.blobs(outcome.tree.session_id, digests)
        large = sum(map(len, blobs.values())) > LARGE_SESSION_BYTES
        yield await gateway.compute(partial(_entries, blobs, syntax, first=index == 0), large=large)
    if blob_count:
        yield syntax.close_map * 2


def _up_to_blobs(tree: RowTree, form: Form, syntax: Syntax, blob_count: int) -> Iterator[bytes]:
    """The whole answer, if it has none."""
    is_one_row = len(tree.leaves) <= 1 and not tree.unselected_turns
    fields = structs.asdict(tree if form == "tree" and not is_one_row else _as_rows(tree))
    del fields["blobs"]
    yield syntax.open_map(len(fields) + 1)
    for index, (name, value) in enumerate(fields.items()):
        yield syntax.key(name, first=index == 0)
        if isinstance(value, list):
            yield from _items(value, syntax)
        else:
            yield syntax.encode(value)
    # JSON has the key only where there are any.
    if blob_count or syntax is AS_MSGPACK:
        yield syntax.key("blobs", first=False) + syntax.open_map(blob_count)
    if not blob_count:
        yield syntax.close_map


def _as_rows(tree: RowTree) -> SessionRows:
    """Its rows are yet to be packed."""
    rows: list[Any] = rows_in(tree)
    return SessionRows(
        BEYOND_TEXT_SCHEMA_VERSION if any(row.is_beyond_text for row in rows) else SCHEMA_VERSION,
        tree.session_id,
        tree.model,
        rows,
        tree.dropped,
        tree.incidents,
        tree.limit,
        tree.main_guessed,
    )


def _items(items: list[Any], syntax: Syntax) -> Iterator[bytes]:
    yield syntax.open_list(len(items))
    for index, item in enumerate(items):
        if index:
            yield syntax.comma
        yield syntax.encode_row(item) if isinstance(item, Row) else syntax.encode(item)
    yield syntax.close_list


def _entries(blobs: Blobs, syntax: Syntax, *, first: bool) -> bytes:
    parts: list[bytes] = []
    for digest, blob in blobs.items():
        parts += syntax.key(digest, first=first and not parts), syntax.encode(blob)
    return b"".join(parts)


def _next_piece(parts: Iterator[bytes]) -> bytes:
    """Empty at the end."""
    taken, size = [], 0
    for part in parts:
        taken.append(part)
        if (size := size + len(part)) >= ENCODED_AT_ONCE:
            break
    return b"".join(taken)
