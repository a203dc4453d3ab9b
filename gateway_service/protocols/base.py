"""What the HTTP layer needs of a wire protocol."""

from typing import Protocol

from gateway_service.core.conversation import Event, Reply, TurnRequest
from gateway_service.errors import GatewayError
from gateway_service.protocols.reader import Reader


class Writer(Protocol):
    """Writes the answer to one request, whole or as server-sent events."""

    def whole(self, reply: Reply) -> bytes: ...

    def event(self, event: Event) -> bytes: ...

    def keep_alive(self) -> bytes:
        """An event that adds nothing, of a kind that agents count as progress. Follows `Started`."""

    def failure(self, error: GatewayError, status: int) -> bytes:
        """The end of a stream that has begun."""


class WireProtocol(Protocol):
    """A module with these two functions is a protocol."""

    def decode(self, body: bytes, reader: Reader) -> tuple[TurnRequest, Writer]: ...

    def error_body(self, error: GatewayError, status: int) -> bytes: ...
