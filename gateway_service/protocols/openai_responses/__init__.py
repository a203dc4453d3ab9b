"""OpenAI Responses."""

from gateway_service.protocols.openai_responses.request import decode
from gateway_service.protocols.wire import error_body

__all__ = ["decode", "error_body"]
