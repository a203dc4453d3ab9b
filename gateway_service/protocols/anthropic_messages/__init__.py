"""Anthropic Messages, and its token counting."""

from gateway_service.protocols.anthropic_messages.request import decode, decode_count
from gateway_service.protocols.anthropic_messages.writer import count_body, error_body

__all__ = ["count_body", "decode", "decode_count", "error_body"]
