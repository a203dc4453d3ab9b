"""Pieces that the writers share."""

from secrets import token_hex
from typing import Any

from msgspec.json import encode

from gateway_service.core.conversation import TokenLogprob
from gateway_service.errors import GatewayError

EVENT_STREAM = b"text/event-stream"
HOLE = "\0hole\0"
_LOWEST_LOGPROB = -9999.0
_OPENAI_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def new_id(prefix: str) -> str:
    return prefix + token_hex(12)


def data_event(payload: object) -> bytes:
    return b"data: %b\n\n" % encode(payload)


def named_event(name: str, /, **fields: object) -> bytes:
    return b"event: %b\n%b" % (name.encode(), data_event({"type": name, **fields}))


def splice_format(event: bytes, holes: int = 1) -> bytes:
    """A `%b` format for an event that is sent for each token. Its last values that are `HOLE` stay open."""
    return b"%b".join(event.replace(b"%", b"%%").rsplit(encode(HOLE), holes))


def openai_logprob(entry: TokenLogprob) -> dict[str, Any]:
    return _token(entry) | {"top_logprobs": [_token(other) for other in entry.alternatives]}


def finite_logprob(entry: TokenLogprob) -> float:
    """JSON has no minus infinity, which a grammar gives to the tokens that it rules out."""
    return max(entry.logprob, _LOWEST_LOGPROB)


def _token(entry: TokenLogprob) -> dict[str, Any]:
    logprob = finite_logprob(entry)
    return {"token": entry.token.decode(errors="replace"), "logprob": logprob, "bytes": list(entry.token)}


def openai_error_body(error: GatewayError, status: int) -> bytes:
    kind = _OPENAI_ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return encode({"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}})
