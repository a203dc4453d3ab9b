"""Routed experts: what a request asks for, and the checks of what comes back."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from gateway_service.core.routing import Routing
from gateway_service.errors import EngineFault

EXPERTS_FLAG = "--enable-return-routed-experts"


class WantedExperts(Struct, frozen=True):
    """Those of each token from `start` on but the last, which the model has not read."""

    routing: Routing
    start: int

    def after(self, packed: bytes | bytearray) -> "WantedExperts":
        """What is still wanted once these have come."""
        return WantedExperts(self.routing, self.start + len(packed) // self.routing.token_bytes)

    def count(self, all_tokens: int) -> int:
        return all_tokens - 1 - self.start

    def pack(self, values: NDArray[np.integer], all_tokens: int) -> bytes:
        """`values` answer a request whose prompt and reply have `all_tokens` together."""
        routing, count = self.routing, self.count(all_tokens)
        shape = (count, routing.layers, routing.per_token)
        if values.shape not in (shape, (count * routing.layers * routing.per_token,)):
            raise EngineFault(
                f"The engine gave {values.size} routed experts, and was asked for those of {count} tokens, "
                f"with {routing.layers} layers of {routing.per_token} by the model's config.json."
            )
        if count and not 0 <= values.min() <= values.max() < routing.experts:
            raise EngineFault(f"The engine names a routed expert that is not among the {routing.experts}.")
        # A router never picks one expert twice. Kernels that route by themselves leave the engine's zeros.
        if routing.per_token > 1 and not values.reshape(shape).any(axis=(1, 2)).all():
            raise EngineFault(
                "The engine gave only zeros as a token's routed experts. Its MoE backend may not report them."
            )
        return values.astype(routing.dtype).tobytes()
