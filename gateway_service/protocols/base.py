"""What the HTTP layer needs of a wire protocol."""

from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct
from starlette.requests import HTTPConnection

from gateway_service.core.conversation import Event, Reply, TurnRequest
from gateway_service.errors import GatewayError
from gateway_service.protocols.reader import Reader


class Writer(Protocol):
    """Writes the answer to one request, whole or as a stream."""

    stream_type: bytes
    """The media type of its stream."""

    def whole(self, reply: Reply) -> bytes: ...

    def event(self, event: Event) -> bytes: ...

    def keep_alive(self) -> bytes:
        """An event that adds nothing, of a kind that agents count as progress. Follows `Started`."""

    def failure(self, error: GatewayError, status: int) -> bytes:
        """The end of a stream that has begun."""


class TurnRoute(Struct, frozen=True):
    """Samples a reply. A path starts at the session's root, and may have `{parameters}`."""

    path: str
    decode: Callable[[bytes, Reader], tuple[TurnRequest, Writer]]


class CountRoute(Struct, frozen=True):
    """Tells how many tokens a request's prompt has."""

    path: str
    decode: Callable[[bytes, Reader], TurnRequest]
    body: Callable[[int], bytes]


class ModelsRoute(Struct, frozen=True):
    """Tells the names that a request's `model` may have, each one's `max_tokens`, and the context length."""

    path: str
    body: Callable[[dict[str, int | None], int], bytes]


AgentRoute = TurnRoute | CountRoute | ModelsRoute


class WireProtocol(Struct, frozen=True, kw_only=True):
    routes: Sequence[AgentRoute]
    read_keys: Callable[[HTTPConnection], list[str]]
    error_body: Callable[[GatewayError, int], bytes]
    recognises: Callable[[HTTPConnection], bool] = lambda _: False
    """Whether a request that matches no route comes from one of this protocol's clients."""
    why_unserved: Callable[[HTTPConnection], str] = lambda _: ""
    """What to tell such a client if its base URL is right. It gets no other protocol's list of models."""


def bearer_or_api_key(request: HTTPConnection) -> list[str]:
    """Anthropic's clients can send both kinds of key at once."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    bearer = token.strip() if scheme.lower() == "bearer" else ""
    return [key for key in (bearer, request.headers.get("x-api-key")) if key]
