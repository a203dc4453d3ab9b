"""What a drain has to know: which requests it must wait for, and whether a balancer must be told of it."""

import asyncio
import time
from collections.abc import Iterator

from starlette.types import ASGIApp, Message, Receive, Scope, Send

STALL_SECONDS = 5
POLL_SECONDS = 0.05
PIECE_BYTES = 2**18
ASKS_FOR_NOTICE = (b"x-rollout-drain", b"announce")


class _Request:
    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._body_is_due = True
        self.waiting_since: float | None = None
        """While it waits for its client to send or to read."""

    @property
    def is_stalled(self) -> bool:
        return self.waiting_since is not None and time.monotonic() - self.waiting_since > STALL_SECONDS

    async def receive(self) -> Message:
        if not self._body_is_due:
            return await self._receive()
        self.waiting_since = time.monotonic()
        try:
            message = await self._receive()
        finally:
            self.waiting_since = None
        self._body_is_due = message.get("more_body", False)
        return message

    async def send(self, message: Message) -> None:
        try:
            for piece in _pieces(message) if len(message.get("body", b"")) > PIECE_BYTES else (message,):
                self.waiting_since = time.monotonic()
                await self._send(piece)
        finally:
            self.waiting_since = None


def _pieces(message: Message) -> Iterator[Message]:
    """Sent whole, a large body would make a slow reader look like one that has stalled."""
    body, more = message["body"], message.get("more_body", False)
    for start in range(0, len(body), PIECE_BYTES):
        end = start + PIECE_BYTES
        yield {**message, "body": body[start:end], "more_body": more or end < len(body)}


class Notice:
    """Wraps an ASGI app, and tells it of the drain.

    A balancer that cuts the turns of a dead replica would take a closed port for death. It says so in a
    header on every request, so each of several processes that has such a turn knows to keep the port open.
    """

    def __init__(self, app: ASGIApp, stop: asyncio.Event) -> None:
        self._app, self._stop = app, stop
        self.is_expected = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["asks_for_notice"] = ASKS_FOR_NOTICE in scope.get("headers", ())
        scope["is_draining"] = self._stop.is_set()
        self.is_expected |= scope["asks_for_notice"]
        await self._app(scope, receive, send)


class InFlight:
    """Wraps an ASGI app, and knows its requests."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._requests: dict[asyncio.Task[object], _Request] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        task = asyncio.current_task()
        assert task
        request = self._requests[task] = _Request(receive, send)
        task.add_done_callback(self._requests.pop)
        try:
            await self._app(scope, request.receive, request.send)
        finally:
            # The server's task goes on until the client has taken the end of the answer.
            request.waiting_since = time.monotonic()

    async def finished_or_stalled(self) -> None:
        while not all(request.is_stalled for request in self._requests.values()):
            await asyncio.sleep(POLL_SECONDS)

    async def cut_off(self) -> None:
        """Again and again, since a cancelled request waits for its client once more as it closes."""
        while self._requests:
            for task in self._requests:
                task.cancel()
            await asyncio.sleep(POLL_SECONDS)
