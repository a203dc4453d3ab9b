"""Whether a vLLM worker's logprobs are those of the distribution that it samples from."""

import asyncio

from client_sdk.records import NEUTRAL_SAMPLING
from gateway_service.core.tokens import TOP_LOGPROBS
from gateway_service.engines.base import Generation
from gateway_service.engines.failures import Interrupted
from gateway_service.engines.link import Link
from gateway_service.engines.vllm.trial import sample_one
from gateway_service.errors import EngineFault

REMEDY = "Start it with --logprobs-mode processed_logprobs"
# A sharp distribution hardly moves when it is cooled, and a flat one when it is heated.
TEMPERATURES = (0.1, 1.0, 2.0)
# Above what half precision makes of one request in different batches.
NOISE = 0.3
_BIASES = ("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias")
_IDLE_WHEN_GREEDY = ("temperature", "top_p", "top_k", "min_p")


def reshaping_parameter(generation: Generation) -> str | None:
    """One that takes sampling away from the model's own distribution, which is all that raw logprobs tell."""
    sampling = generation.sampling
    # On every engine, greedy sampling reports logprobs at temperature 1 and before any cut.
    for name in _IDLE_WHEN_GREEDY + _BIASES if sampling.temperature else _BIASES:
        if getattr(sampling, name) not in (None, getattr(NEUTRAL_SAMPLING, name)):
            return name
    return None if generation.json_schema is None else "response_format"


async def follow_the_temperature(link: Link) -> bool:
    """The sampled tokens differ, but the likeliest are the same at every temperature."""
    answers = await asyncio.gather(*(_likeliest(link, temperature) for temperature in TEMPERATURES))
    shared = [token for token in answers[0] if all(token in answer for answer in answers)]
    if not shared:
        raise EngineFault(
            "The engine gave one prompt different likeliest tokens, so its logprobs are in doubt."
        )
    logprobs = [answer[shared[0]] for answer in answers]
    return max(logprobs) - min(logprobs) > NOISE


async def _likeliest(link: Link, temperature: float) -> dict[int, float]:
    tokens = await sample_one(link, temperature=temperature, top_logprobs=5)
    if not tokens.ids:
        raise Interrupted("aborted a question about its logprobs")
    return dict(tokens.columns[TOP_LOGPROBS][0])
