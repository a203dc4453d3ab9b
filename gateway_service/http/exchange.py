"""Reading a request and refusing one, the same way on every route."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import structlog
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from client_sdk.records import FAULT_HEADER
from gateway_service import errors
from gateway_service.errors import GatewayError
from gateway_service.protocols.base import WireProtocol
from gateway_service.runtime.gateway import LARGE_BODY_BYTES, Gateway

log = structlog.get_logger()

JSON = "application/json"
BODY_SECONDS = 120
DISCARD_SECONDS = 10
STATUSES: dict[type[GatewayError], int] = {
    errors.InvalidRequest: 400,
    errors.Unauthorized: 401,
    errors.NotFound: 404,
    errors.WrongMethod: 405,
    errors.BodyTooSlow: 408,
    errors.Conflict: 409,
    errors.SessionClosed: 410,
    errors.BodyTooLarge: 413,
    errors.Busy: 429,
    errors.EngineFault: 502,
    errors.Unavailable: 503,
}


def gateway_of(request: Request) -> Gateway:
    gateway: Gateway = request.scope["state"]["gateway"]
    return gateway


def stated_size(request: Request) -> int:
    headers = request.headers
    return 0 if "transfer-encoding" in headers else int(headers.get("content-length", 0))


async def read_body(request: Request, limit: int, charge: Callable[[int], None] = lambda size: None) -> bytes:
    """`charge` may refuse it. It is told the size that the headers state, and then how much has arrived."""

    def admit(size: int) -> None:
        if size > limit:
            raise errors.BodyTooLarge(limit)
        charge(size)

    admit(stated_size(request))
    chunks, size = [], 0
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while not request.scope.get("body_read"):
                message = await request.receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                request.scope["body_read"] = not message.get("more_body")
                chunks.append(message["body"])
                size += len(message["body"])
                admit(size)
    except TimeoutError:
        raise errors.BodyTooSlow(f"The request body did not arrive within {BODY_SECONDS} seconds.") from None
    return await gateway_of(request).compute(lambda: b"".join(chunks), large=size > LARGE_BODY_BYTES)


def report(request: Request, error: Exception) -> tuple[GatewayError, int]:
    """Counts and logs a failure, and gives what the caller is told of it, with the status."""
    session_id = request.scope.get("session_id") or request.path_params.get("session_id")
    where = {
        "method": request.method,
        "path": request.scope["path"][:256],
        "session_id": session_id and session_id[:128],
    }
    if not isinstance(error, GatewayError):
        log.error("request_crashed", exc_info=error, **where)
        error = GatewayError("The gateway failed on this request; its log has the details.")
    status = next((STATUSES[kind] for kind in type(error).__mro__ if kind in STATUSES), 500)
    gateway_of(request).metrics.errors.labels(error.code).inc()
    # The message of any other can quote the prompt.
    is_ours = status >= 500 or error.incident in ("mismatch", "capacity")
    reason = {"error": str(error)[:1000]} if is_ours else {"param": error.param and error.param[:128]}
    log.warning("request_failed", code=error.code, status=status, **reason, **where)
    return error, status


class Refusal(Response):
    """An error in the shape of the protocol that was called."""

    def __init__(self, request: Request, protocol: WireProtocol, cause: Exception) -> None:
        error, status = report(request, cause)
        headers = {"retry-after": str(error.retry_seconds)} if error.retry_seconds else {}
        if status < 500 and not error.retry_seconds:
            headers["x-should-retry"] = "false"
        if error.incident == "flood":
            headers[FAULT_HEADER] = "agent"
        super().__init__(protocol.error_body(error, status), status, headers, JSON)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        if not scope.get("body_read"):
            # Most clients read no answer until they have sent all, and a closed connection would hide it.
            with suppress(TimeoutError):
                async with asyncio.timeout(DISCARD_SECONDS):
                    while (await receive()).get("more_body"):
                        pass
        await send({"type": "http.response.body", "body": b""})
