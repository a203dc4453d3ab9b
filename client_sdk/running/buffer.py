"""What a trainer holds while episodes go on beside it."""

from typing import Any

import msgspec

from client_sdk.batch import Batch
from client_sdk.running.options import session_options
from client_sdk.running.stock import Stock


class _Buffer:
    """Any thread may call it. Only `take` waits for episodes."""

    def __init__(self, stock: Stock) -> None:
        self._stock = stock

    def step(self, weight_version: str | int | None = None) -> None:
        """Call it once the engines have new weights. Groups that are now too old are run again.

        Further episodes are sampled only from those weights or later ones. The gateway is asked for their
        label, unless `weight_version` gives it.
        """
        self._stock.step(session_options({"weight_version": weight_version}).weight_version)

    def stats(self) -> dict[str, float]:
        """Flat names and numbers, to log beside `Batch.summary()`."""
        return self._stock.stats()

    def state_dict(self) -> dict[str, Any]:
        """JSON, for `buffer(..., state=...)` over the same source. It holds no episode."""
        state: dict[str, Any] = msgspec.to_builtins(self._stock.position())
        return state


class Buffer(_Buffer):
    """What `GatewayClient.buffer` gives."""

    async def take(self, k: int) -> Batch:
        """`k` whole groups, oldest first. A finite source gives what is left, then `SamplesExhausted`."""
        with self._stock.asking(k) as try_to_take, self._stock.wakeups.for_loop() as wait:
            while (batch := try_to_take()) is None:
                await wait()
            return batch


class SyncBuffer(_Buffer):
    """What `SyncGatewayClient.buffer` gives."""

    def take(self, k: int) -> Batch:
        """`k` whole groups, oldest first. A finite source gives what is left, then `SamplesExhausted`."""
        with self._stock.asking(k) as try_to_take, self._stock.wakeups.for_thread() as wait:
            while (batch := try_to_take()) is None:
                wait()
            return batch
