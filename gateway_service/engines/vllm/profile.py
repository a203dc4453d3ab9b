"""What a vLLM worker says of itself, and which requests it would answer wrongly without a word."""

import asyncio
import os
from contextlib import suppress

from msgspec import Struct, field

from client_sdk.records import Recordable
from gateway_service.engines.base import EngineInfo, Generation
from gateway_service.engines.experts import EXPERTS_FLAG
from gateway_service.engines.failures import Unfit, WorkerFailure
from gateway_service.engines.link import Link
from gateway_service.engines.profile import ListedModel, Profile, listed_models, parse
from gateway_service.engines.vllm.api import Vllm
from gateway_service.engines.vllm.logprobs import REMEDY, follow_the_temperature, reshaping_parameter
from gateway_service.engines.vllm.trial import sample_one
from gateway_service.errors import UnknownAdapter, UnsupportedSampling

LEAST_TEMPERATURE = 0.01
# The first answer runs a survey of the machine, and the worker's own probe must not time out meanwhile.
SERVER_INFO_SECONDS = 3
CANNOT_RECORD: dict[Recordable, str | None] = {
    "routed_experts": f"The gateway does not support vLLM's {EXPERTS_FLAG}. Use SGLang with that flag",
    "sampling_mask": "The gateway does not support vLLM's --return-sampling-mask. Use SGLang 1.0 or later",
}


class _Findings:
    """Learned when a request first needs them, since a worker that is paused or asleep cannot sample."""

    def __init__(self, processed: bool | None = None) -> None:
        self.processed = processed
        self.heeds_names: bool | None = None
        self.adapters: set[str | None] = set()
        self.learning = asyncio.Lock()


class VllmProfile(Profile, frozen=True):
    found: _Findings = field(default_factory=_Findings)

    async def vet(self, link: Link, generation: Generation) -> None:
        await super().vet(link, generation)
        if 0 < (generation.sampling.temperature or 0) < LEAST_TEMPERATURE:
            raise UnsupportedSampling(
                f"`temperature`: vLLM would raise it to {LEAST_TEMPERATURE}. Use that, or 0.", "temperature"
            )
        if generation.adapter is not None:
            await self._vet_adapter(link, generation.adapter)
        if (name := reshaping_parameter(generation)) and not await self._has_processed_logprobs(link):
            raise UnsupportedSampling(
                f"`{name}` cannot be used: the engine is vLLM with raw logprobs, which ignore it. {REMEDY}.",
                name,
            )

    async def _has_processed_logprobs(self, link: Link) -> bool:
        async with self.found.learning:
            if self.found.processed is None:
                self.found.processed = await follow_the_temperature(link)
            return self.found.processed

    async def _vet_adapter(self, link: Link, name: str) -> None:
        """vLLM takes an adapter's name in `model`, where the base model's own names are valid too."""
        found = self.found
        async with found.learning:
            if name not in found.adapters:
                models = await listed_models(link)
                found.adapters = {one.id for one in models if one.parent or one.root != models[0].root}
            if name not in found.adapters:
                raise UnknownAdapter(name)
            if found.heeds_names is None:
                found.heeds_names = await _refuses_an_unknown_name(link)
        if not found.heeds_names:
            raise UnknownAdapter(
                name,
                "It lists the name, but answers to any, so it may sample the base model. "
                "Start vLLM 0.23 or later, without VLLM_SKIP_MODEL_NAME_VALIDATION",
            )


class _ModelConfig(Struct):
    logprobs_mode: str


class _Config(Struct):
    model_config: _ModelConfig


class _ServerInfo(Struct):
    vllm_config: _Config


async def read_vllm(link: Link, model: ListedModel) -> Profile:
    status, _ = await link.call(Vllm.path, b"{}")
    if status in (403, 404):
        raise Unfit(f"is vLLM without the route {Vllm.path}. Start it with --enable-scale-out")
    mode = await _stated_logprobs_mode(link)
    if mode not in (None, "raw_logprobs", "processed_logprobs"):
        raise Unfit(f"is vLLM that gives {mode} in place of logprobs. {REMEDY}")
    info = EngineInfo(model=model.root, context_length=model.max_model_len)
    found = _Findings(processed=None if mode is None else mode == "processed_logprobs")
    return VllmProfile(Vllm(), info, ready_path="/health", found=found, record_remedies=CANNOT_RECORD)


async def _stated_logprobs_mode(link: Link) -> str | None:
    """The route exists only under VLLM_SERVER_DEV_MODE, and crashes where vLLM has no pip."""
    with suppress(TimeoutError, WorkerFailure):
        async with asyncio.timeout(SERVER_INFO_SECONDS):
            answer = await link.call_apart("/server_info?config_format=json")
        if server := parse(*answer, _ServerInfo):
            return server.vllm_config.model_config.logprobs_mode
    return None


async def _refuses_an_unknown_name(link: Link) -> bool:
    try:
        await sample_one(link, adapter=os.urandom(16).hex())
    except UnknownAdapter:
        return True
    return False
