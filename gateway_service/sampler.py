"""Samples one reply, and reads it as it comes."""

import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing

from msgspec import Struct

from gateway_service.codec import Codec
from gateway_service.engines.base import Finish, Generation
from gateway_service.engines.pool import EnginePool
from gateway_service.errors import EngineFault
from gateway_service.events import TokenLogprob


class Sample(Struct, frozen=True):
    ids: list[int]
    logprobs: list[float]
    alternatives: list[Sequence[tuple[int, float]]]
    finish: Finish
    seconds: float

    def token_logprobs(self, codec: Codec) -> list[TokenLogprob]:
        def spelled(token_id: int, logprob: float, others: Sequence[tuple[int, float]] = ()) -> TokenLogprob:
            return TokenLogprob(codec.token_bytes(token_id), logprob, [spelled(*other) for other in others])

        return list(map(spelled, self.ids, self.logprobs, self.alternatives or [()] * len(self.ids)))


async def sample_reply(
    engines: EnginePool, generation: Generation, on_ids: Callable[[list[int]], Awaitable[None]]
) -> Sample:
    began = time.perf_counter()
    ids: list[int] = []
    logprobs: list[float] = []
    alternatives: list[Sequence[tuple[int, float]]] = []
    finish = None
    async with aclosing(engines.generate(generation)) as chunks:
        async for chunk in chunks:
            ids += chunk.ids
            logprobs += chunk.logprobs
            alternatives += chunk.alternatives
            finish = chunk.finish
            await on_ids(chunk.ids)
    if finish is None or not ids:
        raise EngineFault("The engine ended a generation without a finished reply.")
    return Sample(ids, logprobs, alternatives, finish, time.perf_counter() - began)
