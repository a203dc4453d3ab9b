"""The error shape of both OpenAI protocols."""

from msgspec.json import encode

from gateway_service.errors import GatewayError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def error_body(error: GatewayError, status: int) -> bytes:
    kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return encode({"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}})
