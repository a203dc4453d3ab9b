"""Conversations to token ids and back, for any chat template."""

from gateway_service.codec.codec import Codec, Context

__all__ = ["Codec", "Context"]
