"""OpenAI Chat Completions."""

from gateway_service.protocols.openai_chat.request import decode
from gateway_service.protocols.openai_chat.writer import models_body
from gateway_service.protocols.wire import error_body

__all__ = ["decode", "error_body", "models_body"]
