"""The Gemini API: `generateContent`, its stream, and its token counting."""

import re
from collections.abc import Iterator

from starlette.requests import HTTPConnection

from gateway_service.protocols.base import AgentRoute, CountRoute, TurnRoute, WireProtocol, bearer_or_api_key
from gateway_service.protocols.gemini.request import decode, decode_count, decode_stream
from gateway_service.protocols.gemini.writer import count_body, error_body

_KEY_HEADER = "x-goog-api-key"
_OWN_PATH = re.compile(r"/v1(?:beta|alpha)/|:(?:generateContent|streamGenerateContent|countTokens)$")
_UNDER_RIGHT_BASE = re.compile(r"(?:/sessions/[^/]+)?/v1(?:beta|alpha)?/(?!v1)")


def _routes() -> Iterator[AgentRoute]:
    for version in ("v1", "v1beta", "v1alpha"):
        model = f"/{version}/models/{{model:path}}"
        yield TurnRoute(f"{model}:generateContent", decode)
        yield TurnRoute(f"{model}:streamGenerateContent", decode_stream)
        yield CountRoute(f"{model}:countTokens", decode_count, count_body)


def _read_keys(request: HTTPConnection) -> list[str]:
    keys = request.headers.get(_KEY_HEADER), request.query_params.get("key"), *bearer_or_api_key(request)
    return list(filter(None, keys))


def _recognises(request: HTTPConnection) -> bool:
    has_its_key = _KEY_HEADER in request.headers or "key" in request.query_params
    return has_its_key or bool(_OWN_PATH.search(request.scope["path"]))


def _why_unserved(request: HTTPConnection) -> str:
    if not _UNDER_RIGHT_BASE.match(request.scope["path"]):
        return ""
    return (
        "Listing or getting models is not served to Gemini clients, nor is anything but "
        "models/NAME:generateContent, :streamGenerateContent and :countTokens."
    )


PROTOCOL = WireProtocol(
    routes=list(_routes()),
    read_keys=_read_keys,
    error_body=error_body,
    recognises=_recognises,
    why_unserved=_why_unserved,
)
