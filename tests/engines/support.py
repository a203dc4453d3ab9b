import asyncio
from contextlib import aclosing, asynccontextmanager
from functools import cache
from types import SimpleNamespace

from client_sdk.columns import LOGPROBS
from client_sdk.records import Sampling
from gateway_service.core.tokens import TOP_LOGPROBS, SampledTokens
from gateway_service.engines.base import Generation
from gateway_service.engines.pool import EnginePool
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


@asynccontextmanager
async def pool_of(engine):
    async with engine, EnginePool([engine.url]) as pool:
        await pool.verify("Hello", [7])
        yield pool


def generation(prompt=(1, 3, 4), **options):
    sampling = {name: options.pop(name) for name in Sampling.__struct_fields__ if name in options}
    parts = [",".join(map(str, part)).encode() for part in (prompt[:1], prompt[1:]) if part]
    return Generation(
        prompt=parts,
        prompt_tokens=len(prompt),
        sampling=Sampling(**NEUTRAL | sampling),
        **{"stop_ids": [STOP_ID]} | options,
    )


async def sample(pool, prompt=(1, 3, 4), **options):
    """All the chunks of one generation, as one."""
    async with aclosing(pool.generate(generation(prompt, **options))) as stream:
        return join([chunk async for chunk in stream])


def join(chunks):
    assert [bool(chunk.finish) for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    tokens = SampledTokens()
    for chunk in chunks:
        tokens.extend(chunk.tokens)
    logprobs, alternatives = tokens.columns[LOGPROBS.name], tokens.columns.get(TOP_LOGPROBS, [])
    return SimpleNamespace(
        ids=tokens.ids, logprobs=logprobs, alternatives=alternatives, finish=chunks[-1].finish
    )


def spans(reply):
    return [(span.version, span.start, span.end) for span in reply.finish.weight_versions]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)
