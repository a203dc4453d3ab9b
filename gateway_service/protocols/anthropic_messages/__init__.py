"""Anthropic Messages, and its token counting."""

from gateway_service.protocols.anthropic_messages.request import decode, decode_count
from gateway_service.protocols.anthropic_messages.writer import count_body, error_body
from gateway_service.protocols.base import CountRoute, TurnRoute, WireProtocol, bearer_or_api_key

PROTOCOL = WireProtocol(
    routes=[
        TurnRoute("/v1/messages", decode),
        CountRoute("/v1/messages/count_tokens", decode_count, count_body),
    ],
    read_keys=bearer_or_api_key,
    error_body=error_body,
    recognises=lambda request: "anthropic-version" in request.headers,
)
