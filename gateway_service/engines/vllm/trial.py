"""Requests of our own, to learn what a vLLM worker does where it does not say."""

from msgspec.structs import replace

from client_sdk.records import NEUTRAL_SAMPLING
from gateway_service.core.tokens import SampledTokens
from gateway_service.engines import exchange
from gateway_service.engines.base import EngineInfo, Generation
from gateway_service.engines.failures import Unfit
from gateway_service.engines.link import Link
from gateway_service.engines.profile import Profile
from gateway_service.engines.vllm.api import Vllm
from gateway_service.errors import InvalidRequest

_UNVETTED = Profile(Vllm(), EngineInfo(model=None, context_length=None), ready_path="/health")


async def sample_one(
    link: Link, *, temperature: float = 1.0, top_logprobs: int = 0, adapter: str | None = None
) -> SampledTokens:
    """Streamed, since only the wait for a stream has a limit while vLLM is paused."""
    generation = Generation(
        prompt=[b"1"],
        prompt_tokens=1,
        sampling=replace(NEUTRAL_SAMPLING, temperature=temperature, max_tokens=1),
        stop_ids=(),
        top_logprobs=top_logprobs,
        adapter=adapter,
        stream=True,
    )
    try:
        outputs = [output async for output in exchange.generate(link, _UNVETTED, generation)]
    except InvalidRequest as refused:
        # It was not the agent that asked.
        raise Unfit(f"refuses a request for one token ({refused})") from None
    return outputs[-1].tokens
