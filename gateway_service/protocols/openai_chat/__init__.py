"""OpenAI Chat Completions."""

from gateway_service.protocols.base import ModelsRoute, TurnRoute, WireProtocol, bearer_or_api_key
from gateway_service.protocols.openai_chat.request import decode
from gateway_service.protocols.openai_chat.writer import models_body
from gateway_service.protocols.wire import openai_error_body

TURN = TurnRoute("/v1/chat/completions", decode)
PROTOCOL = WireProtocol(
    routes=[TURN, ModelsRoute("/v1/models", models_body)],
    read_keys=bearer_or_api_key,
    error_body=openai_error_body,
)
