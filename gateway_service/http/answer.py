"""Carries a turn's events to the agent, whole or as a stream."""

import asyncio
from collections.abc import Sequence

from starlette.requests import ClientDisconnect
from starlette.types import Send

from gateway_service.core.conversation import Event, Reply, Started
from gateway_service.errors import GatewayError
from gateway_service.protocols.base import Writer
from gateway_service.runtime.peer import Peer

UNBUFFERED = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class Answer:
    """A stream's status waits for the engine or the first keep-alive, so most errors get a status."""

    _writer: Writer
    _started: Started

    def __init__(self, send: Send, peer: Peer) -> None:
        self._send, self.peer = send, peer
        self._stream = False
        self._order = asyncio.Lock()
        self.begun = False
        self.replied = False

    def start(self, writer: Writer, started: Started, *, stream: bool) -> None:
        self._writer, self._started, self._stream = writer, started, stream

    async def check_awaited(self) -> None:
        if await self.peer.has_left():
            raise ClientDisconnect

    async def emit(self, events: Sequence[Event]) -> None:
        reply = events[-1] if events and isinstance(events[-1], Reply) else None
        self.replied = reply is not None
        if self._stream:
            await self._write(self._opening() + b"".join(map(self._writer.event, events)), last=self.replied)
        elif reply:
            body = self._writer.whole(reply)
            headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
            self.begun = True
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            await self._send({"type": "http.response.body", "body": body})

    async def keep_alive(self) -> None:
        if self._stream:
            await self._write(b"" if self.replied else self._opening() + self._writer.keep_alive())

    async def fail(self, error: GatewayError, status: int) -> None:
        await self._write(self._writer.failure(error, status), last=True)

    def _opening(self) -> bytes:
        return b"" if self.begun else self._writer.event(self._started)

    async def _write(self, data: bytes, *, last: bool = False) -> None:
        is_first, self.begun = not self.begun, True
        if is_first or data or last:
            async with self._order:
                if is_first:
                    headers = [(b"content-type", self._writer.stream_type), *UNBUFFERED]
                    await self._send({"type": "http.response.start", "status": 200, "headers": headers})
                await self._send({"type": "http.response.body", "body": data, "more_body": not last})
