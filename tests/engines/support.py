import asyncio
from contextlib import aclosing
from functools import cache

from client_sdk.records import Sampling
from gateway_service.engines.base import Chunk, Generation
from gateway_service.local_engine.checkpoint import checkpoint_folder
from tools.support.models import SMOLLM2

CONTEXT_LENGTH = 256
NEUTRAL = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
    "max_tokens": 100,
}
STOP_ID = 2


@cache
def real_model():
    """SmolLM2's folder, with its weights."""
    return checkpoint_folder(SMOLLM2)


def generation(prompt=(1, 3, 4), **options):
    sampling = {name: options.pop(name) for name in Sampling.__struct_fields__ if name in options}
    parts = [",".join(map(str, part)).encode() for part in (prompt[:1], prompt[1:]) if part]
    return Generation(
        prompt=parts, sampling=Sampling(**NEUTRAL | sampling), **{"stop_ids": [STOP_ID]} | options
    )


async def sample(pool, prompt=(1, 3, 4), **options):
    """All the chunks of one generation, as one."""
    async with aclosing(pool.generate(generation(prompt, **options))) as stream:
        return join([chunk async for chunk in stream])


def join(chunks):
    assert [bool(chunk.finish) for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    return Chunk(
        [token for chunk in chunks for token in chunk.ids],
        [logprob for chunk in chunks for logprob in chunk.logprobs],
        [top for chunk in chunks for top in chunk.alternatives],
        chunks[-1].finish,
    )


def spans(reply):
    return [(span.version, span.start, span.end) for span in reply.finish.weight_versions]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)
