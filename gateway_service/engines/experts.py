"""Routed experts: what a request asks for, and the checks of what comes back."""

import asyncio

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from gateway_service.core.decoding import from_base64
from gateway_service.core.routing import Routing
from gateway_service.errors import EngineFault

EXPERTS_FLAG = "--enable-return-routed-experts"
SLICE_CHARS = 2**20


class WantedExperts(Struct, frozen=True):
    """Those of each token from `start` on but the last, which the model has not read."""

    routing: Routing
    start: int

    def after(self, packed: bytes | bytearray) -> "WantedExperts":
        """What is still wanted once these have come."""
        return WantedExperts(self.routing, self.start + len(packed) // self.routing.token_bytes)

    def count(self, all_tokens: int) -> int:
        return all_tokens - 1 - self.start

    async def pack(self, base64: memoryview, all_tokens: int) -> bytes:
        """`base64` is of 32-bit numbers, for a request whose prompt and reply have `all_tokens` together.

        A long prompt's fill 100 MB, so other requests get a turn between slices.
        """
        routing, count = self.routing, self.count(all_tokens)
        width = routing.layers * routing.per_token
        three_tokens = 16 * width
        step = three_tokens * (SLICE_CHARS // three_tokens + 1)
        parts, given = [], 0
        for start in range(0, len(base64), step):
            if start:
                await asyncio.sleep(0)
            values = np.frombuffer(from_base64(base64[start : start + step]), "<i4")
            given += values.size
            if values.size % width == 0:
                parts.append(self._narrowed(values.reshape(-1, width)))
        packed = b"".join(parts)
        if (given, len(packed)) != (count * width, count * routing.token_bytes):
            raise EngineFault(
                f"The engine gave {given} routed experts, and was asked for those of {count} tokens, "
                f"with {routing.layers} layers of {routing.per_token} by the model's config.json."
            )
        return packed

    def _narrowed(self, by_token: NDArray[np.int32]) -> bytes:
        routing = self.routing
        if not 0 <= by_token.min() <= by_token.max() < routing.experts:
            raise EngineFault(f"The engine names a routed expert that is not among the {routing.experts}.")
        # A router never picks one expert twice. Kernels that route by themselves leave the engine's zeros.
        if routing.per_token > 1 and not by_token.any(axis=1).all():
            raise EngineFault(
                "The engine gave only zeros as a token's routed experts. Its MoE backend may not report them."
            )
        return by_token.astype(routing.dtype).tobytes()
