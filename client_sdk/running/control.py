"""Requests to the gateway's control routes. Each is safe to repeat, and is repeated through an outage."""

import asyncio
import os
import random
import time
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec

from client_sdk.errors import GatewayRefusal, InfrastructureError
from client_sdk.formats.values import http_url

T = TypeVar("T")

URL_VARIABLE = "GATEWAY_URL"
KEY_VARIABLE = "GATEWAY_ADMIN_KEY"
MSGPACK = "application/msgpack"
TRY_AGAIN = (408, 429, 500, 502, 503, 504)
PATIENCE_SECONDS = 60.0
FIRST_CONTACT_SECONDS = 1.0


class Answer(msgspec.Struct, frozen=True):
    url: str
    request: str
    content_type: str
    body: bytes

    def decode(self, kind: type[T]) -> T:
        codec = msgspec.msgpack if self.content_type == MSGPACK else msgspec.json
        try:
            value: T = codec.decode(self.body, type=kind)
        except msgspec.DecodeError as error:
            raise self.refusal(error) from None
        return value

    def refusal(self, fault: Exception) -> GatewayRefusal:
        return GatewayRefusal(f"{self.url} does not answer {self.request} as a gateway: {fault}")


class Control:
    def __init__(self, url: str, admin_key: str | None, patience: float) -> None:
        url_name = URL_VARIABLE if url and url == os.environ.get(URL_VARIABLE) else "The gateway's URL"
        self.url = http_url(url, url_name).rstrip("/")
        if urlsplit(self.url).path.endswith("/v1"):
            raise ValueError(f"{url_name} must be the root URL, so drop /v1: {self.url.removesuffix('/v1')}")
        self._key_is_exported = admin_key == os.environ.get(KEY_VARIABLE)
        if admin_key and not (admin_key.isascii() and admin_key.isprintable()):
            key_name = KEY_VARIABLE if self._key_is_exported else "The admin key"
            raise ValueError(f"{key_name} must be printable ASCII. Does it end in a newline?")
        self.admin_key = admin_key
        self.patience = patience
        self._http: aiohttp.ClientSession | None = None
        self._has_answered = False

    async def read(self, kind: type[T], method: str, path: str, **request: Any) -> T:
        answer = await self.send(method, path, **request)
        return answer.decode(kind)

    async def send(self, method: str, path: str, *, patience: float | None = None, **request: Any) -> Answer:
        """Each request has its own patience, from its first failure on, whatever became of the others."""
        failing_since = None
        pause = 0.1
        while True:
            try:
                return await self._send_once(method, path, **request)
            except _TryAgain as failure:
                failing_since = failing_since or time.monotonic()
                left = failing_since + self._patience(patience) - time.monotonic()
                if left <= 0:
                    raise InfrastructureError(str(failure)) from None
                await asyncio.sleep(min(left, failure.retry_after + pause * random.uniform(0.5, 1)))
                pause = min(2 * pause, 5)

    async def aclose(self) -> None:
        if self._http is not None:
            await self._http.close()
            self._http = None

    def _patience(self, limit: float | None) -> float:
        # A gateway that has never answered is more likely a wrong URL than an outage.
        patience = self.patience if self._has_answered else min(self.patience, FIRST_CONTACT_SECONDS)
        return patience if limit is None else min(patience, limit)

    async def _send_once(
        self,
        method: str,
        path: str,
        body: object = None,
        params: dict[str, str] | None = None,
        accept: str = "application/json",
    ) -> Answer:
        data = None if body is None else msgspec.json.encode(body)
        headers = {"Accept": accept, "Content-Type": "application/json"}
        # A user and password in the URL, as for a proxy, take the same header.
        if self.admin_key and "@" in urlsplit(self.url).netloc:
            headers["x-api-key"] = self.admin_key
        elif self.admin_key:
            headers["Authorization"] = f"Bearer {self.admin_key}"
        try:
            async with self._connections().request(
                method, self.url + path, data=data, params=params, headers=headers, allow_redirects=False
            ) as response:
                content = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = str(error) or type(error).__name__
            raise _TryAgain(f"Cannot reach the gateway at {self.url} ({cause}). Is it running?") from None
        self._has_answered = True
        if response.status >= 300:
            raise self._failure(f"{method} {self.url}{path}", response, content)
        return Answer(self.url, f"{method} {path}", response.content_type, content)

    def _failure(self, request: str, response: aiohttp.ClientResponse, content: bytes) -> Exception:
        try:
            error = msgspec.json.decode(content)["error"]
            message, code = error["message"], error["code"]
        except (msgspec.DecodeError, LookupError, TypeError):
            message, code = f"{content[:200]!r}. Is that the gateway's root URL?", None
        if code == "invalid_api_key":
            message = self._advice_on_key()
        message = f"{request} answered {response.status}: {message}"
        if response.status not in TRY_AGAIN:
            return GatewayRefusal(message, response.status, code)
        retry_after = response.headers.get("Retry-After", "")
        return _TryAgain(message, int(retry_after) if retry_after.isdecimal() else 0)

    def _advice_on_key(self) -> str:
        """Only the client knows where its key came from."""
        where = f"Set {KEY_VARIABLE} before the client is made, or pass it as admin_key."
        if not self.admin_key:
            return f"The gateway needs its admin key, and none was sent. {where}"
        if self._key_is_exported:
            return f"The admin key in {KEY_VARIABLE} is wrong. Set it to the one that the gateway runs with."
        return f"The admin key given as admin_key or --admin-key is wrong. Either wins over {KEY_VARIABLE}."

    def _connections(self) -> aiohttp.ClientSession:
        if self._http is None:
            timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=120)
            self._http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=128), timeout=timeout)
        return self._http


class _TryAgain(Exception):
    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after
