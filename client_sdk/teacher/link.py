"""Requests to the teacher's engine. They change nothing there, so each is repeated through an outage."""

import asyncio
import random
import time
from collections.abc import Callable
from typing import Any, Self, TypeVar

import aiohttp
import msgspec

from client_sdk.errors import InfrastructureError, RolloutError
from client_sdk.formats.values import http_url, printable
from client_sdk.running.control import FIRST_CONTACT_SECONDS, TRY_AGAIN

T = TypeVar("T")

LONGEST_PAUSE_SECONDS = 5
HINTS = {
    401: "Give the engine's --api-key as api_key, and see that the URL is an engine's and not a gateway's.",
    404: "Is that the root URL of SGLang, or of vLLM with --enable-scale-out?",
}


class Interrupted(Exception):
    """The same request may well succeed later."""


class Link:
    def __init__(self, url: str, api_key: str | None, timeout: float, patience: float) -> None:
        self.url = http_url(url, "The teacher's URL").rstrip("/")
        if self.url.endswith("/v1"):
            raise ValueError(f"The teacher's URL is its root, so drop /v1: {self.url.removesuffix('/v1')}")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise ValueError("api_key must be printable ASCII. Does it end in a newline?")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._timeout, self._patience = timeout, patience
        self._has_answered = False

    async def __aenter__(self) -> Self:
        self._http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=self._headers)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._http.close()

    async def ask(
        self, path: str, body: object, shape: type[T], check: Callable[[T], None] = lambda answer: None
    ) -> T:
        """A GET, if there is no body. `check` may raise `Interrupted`."""
        data = None if body is None else msgspec.json.encode(body)
        failing_since, pause = None, 0.1
        while True:
            try:
                answer = self._decode(path, await self._send(path, data), shape)
                check(answer)
                return answer
            except Interrupted as failure:
                failing_since = failing_since or time.monotonic()
                # An engine that has never answered is more likely a wrong URL than an outage.
                patience = (
                    self._patience if self._has_answered else min(self._patience, FIRST_CONTACT_SECONDS)
                )
                if time.monotonic() - failing_since >= patience:
                    raise InfrastructureError(f"The teacher at {self.url}{path} {failure}") from None
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)

    async def _send(self, path: str, data: bytes | None) -> bytes:
        method = "GET" if data is None else "POST"
        limit = aiohttp.ClientTimeout(total=self._timeout, sock_connect=10)
        try:
            async with self._http.request(
                method, self.url + path, data=data, timeout=limit, allow_redirects=False
            ) as response:
                content = await response.read()
        except aiohttp.ClientError as error:
            raise Interrupted(f"cannot be reached ({str(error) or type(error).__name__}).") from None
        except TimeoutError:
            raise Interrupted(f"did not answer within the timeout of {self._timeout:g} seconds.") from None
        self._has_answered = True
        if response.status == 200:
            return content
        cause = (
            f"answered {response.status}: {_message_in(content)}. {HINTS.get(response.status, '')}".strip()
        )
        if response.status in TRY_AGAIN:
            raise Interrupted(cause)
        raise RolloutError(f"The teacher at {self.url}{path} {cause}")

    def _decode(self, path: str, content: bytes, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(content, type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise RolloutError(f"{self.url}{path} does not answer as SGLang or vLLM does: {error}.") from None


def _message_in(content: bytes) -> str:
    value: Any
    try:
        value = msgspec.json.decode(content)
    except (msgspec.DecodeError, UnicodeDecodeError):
        value = content.decode(errors="replace")
    for key in ("error", "message", "detail"):
        if isinstance(value, dict):
            value = value.get(key, value)
    return printable(" ".join(str(value)[:400].split())).rstrip(".")
