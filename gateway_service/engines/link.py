"""HTTP to one worker: its key, its failures by name, and waits that can be called off."""

import asyncio
import socket
from collections.abc import AsyncGenerator, Awaitable
from contextlib import suppress
from functools import cache
from time import monotonic
from typing import TypeVar

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from client_sdk.sockets import keep_alive
from gateway_service.engines.failures import Interrupted, WorkerFailure, message_in, refusal
from gateway_service.errors import InvalidRequest

T = TypeVar("T")

EVENT_OPENINGS = (b"data: {", b"data:{")
BATCH_BYTES = 2**18
CONNECT_SECONDS = 10
# SGLang and vLLM close an idle connection after 5 seconds.
IDLE_SECONDS = 3


class Unreachable(WorkerFailure):
    """No connection can be made."""


class CalledOff(WorkerFailure):
    """The gateway has stopped waiting."""


class TimedOut(CalledOff):
    def __init__(self) -> None:
        super().__init__("has been paused or silent for too long")


class Removed(CalledOff):
    def __init__(self) -> None:
        super().__init__("was removed before it answered")


def worker_url(text: str) -> str:
    """The one spelling of a worker's URL."""
    try:
        url = URL(text.strip())
        valid = url.scheme in ("http", "https") and url.host and url.port and " " not in url.host
    except ValueError:
        valid = False
    if not valid or url.user or url.password or url.query_string or url.fragment:
        raise InvalidRequest(
            "An engine's URL looks like http://host:30000, with no password or query.", "url"
        )
    return str(url).rstrip("/").removesuffix("/v1")


def open_client(api_key: str | None) -> aiohttp.ClientSession:
    headers = {"Content-Type": "application/json"} | (
        {"Authorization": f"Bearer {api_key}"} if api_key else {}
    )
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(
            limit=0, keepalive_timeout=IDLE_SECONDS, socket_factory=_watched_socket
        ),
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
        headers=headers,
        skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
        cookie_jar=aiohttp.DummyCookieJar(),
        read_bufsize=2**20,
    )


def _watched_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """The kernel of a paused engine answers keep-alives, and a host that has lost power does not."""
    sock = socket.socket(*address[:3])
    keep_alive(sock, idle_seconds=15, probe_seconds=5, probes=3)
    return sock


async def _read_batch(content: aiohttp.StreamReader, due: float) -> bytes:
    """The next bytes, with those that follow them before `due`."""
    pieces = [await content.readany()]
    if (seconds := due - monotonic()) > 0:
        size = len(pieces[0])
        # A stream that is cut says so again at the next read.
        with suppress(TimeoutError, aiohttp.ClientError, OSError):
            async with asyncio.timeout(seconds):
                while size < BATCH_BYTES and (piece := await content.readany()):
                    pieces.append(piece)
                    size += len(piece)
    return b"".join(pieces)


class SentOnce(aiohttp.BytesPayload):
    """A body that is let go when it is written, since its answer may take minutes."""

    async def write_with_length(self, writer: AbstractStreamWriter, content_length: int | None) -> None:
        await super().write_with_length(writer, content_length)
        self._value = b""


Body = bytes | SentOnce


class Link:
    def __init__(self, url: str, client: aiohttp.ClientSession) -> None:
        self._client = client
        self._url_of = cache(lambda path: URL(url + path))
        self._waits: dict[asyncio.Timeout, tuple[float, bool]] = {}
        self._called_off: dict[asyncio.Timeout, type[CalledOff]] = {}

    async def call(
        self, path: str, body: Body | None = None, headers: dict[str, str] | None = None
    ) -> tuple[int, bytes]:
        return await self._wait(self._call(path, body, headers), stream=False)

    async def call_apart(self, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        """For a route that may crash: uvicorn would then drop the connection under our next request."""
        return await self.call(path, body, {"Connection": "close"})

    async def fetch(self, path: str, body: Body, headers: dict[str, str] | None = None) -> bytes:
        status, reply = await self.call(path, body, headers)
        if status != 200:
            raise refusal(status, message_in(reply))
        return reply

    async def events(
        self, path: str, body: Body, headers: dict[str, str], batch_seconds: float = 0
    ) -> AsyncGenerator[list[memoryview]]:
        """A stream's events, in batches that far apart. The first and the last come at once.

        Closing this hangs up.
        """
        async with await self._wait(self._send(path, body, headers), stream=True) as response:
            if response.status != 200:
                raise refusal(response.status, message_in(await self._wait(response.read(), stream=True)))
            # An event can have 100 MB of routed experts, so it grows in place and is never copied whole.
            unfinished, due = bytearray(), 0.0
            while piece := await self._wait(_read_batch(response.content, due), stream=True):
                first, *others = piece.split(b"\n")
                unfinished += first
                if others:
                    lines: list[bytes | bytearray] = [unfinished, *others[:-1]]
                    unfinished = bytearray(others[-1])
                    if events := [memoryview(line)[5:] for line in lines if line.startswith(EVENT_OPENINGS)]:
                        due = monotonic() + batch_seconds
                        yield events

    def give_up(self, reason: type[CalledOff], *, before: float, whole_replies: bool) -> None:
        """Ends the waits that began before a time. One timer for each would cost every token some CPU."""
        for timeout, (since, stream) in self._waits.items():
            if since < before and (stream or whole_replies) and not timeout.expired():
                self._called_off[timeout] = reason
                timeout.reschedule(0)

    async def _call(self, path: str, body: Body | None, headers: dict[str, str] | None) -> tuple[int, bytes]:
        async with await self._send(path, body, headers) as response:
            return response.status, await response.read()

    async def _send(
        self, path: str, body: Body | None, headers: dict[str, str] | None
    ) -> aiohttp.ClientResponse:
        method = "GET" if body is None else "POST"
        url = self._url_of(path)
        return await self._client.request(method, url, data=body, headers=headers, allow_redirects=False)

    async def _wait(self, answer: Awaitable[T], *, stream: bool) -> T:
        timeout = asyncio.timeout(None)
        try:
            async with timeout:
                self._waits[timeout] = monotonic(), stream
                return await answer
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise Unreachable("cannot be reached") from None
        except (aiohttp.ClientError, OSError):
            if timeout.expired():
                raise self._called_off[timeout] from None
            raise Interrupted("closed the connection before the end of its answer") from None
        finally:
            del self._waits[timeout]
            self._called_off.pop(timeout, None)
