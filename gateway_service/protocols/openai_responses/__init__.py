"""OpenAI Responses."""

from gateway_service.protocols.openai_errors import error_body
from gateway_service.protocols.openai_responses.request import decode

__all__ = ["decode", "error_body"]
