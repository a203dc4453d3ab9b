"""The protocols that the gateway speaks."""

from starlette.requests import HTTPConnection

from gateway_service.protocols import anthropic_messages, gemini, openai_chat, openai_responses
from gateway_service.protocols.base import WireProtocol

PROTOCOLS = [openai_chat.PROTOCOL, anthropic_messages.PROTOCOL, openai_responses.PROTOCOL, gemini.PROTOCOL]
DEFAULT_PROTOCOL = openai_chat.PROTOCOL
"""The control routes take their keys and give their errors as it does."""


def protocol_of(request: HTTPConnection) -> WireProtocol:
    """For a request that matches no route."""
    return next((protocol for protocol in PROTOCOLS if protocol.recognises(request)), DEFAULT_PROTOCOL)
