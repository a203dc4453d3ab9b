"""OpenAI Responses."""

from gateway_service.protocols.base import TurnRoute, WireProtocol, bearer_or_api_key
from gateway_service.protocols.openai_responses.request import decode
from gateway_service.protocols.wire import openai_error_body

PROTOCOL = WireProtocol(
    routes=[TurnRoute("/v1/responses", decode)],
    read_keys=bearer_or_api_key,
    error_body=openai_error_body,
)
