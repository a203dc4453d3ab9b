"""Asks a worker what it is, and refuses one that the gateway cannot work with."""

from gateway_service.engines.link import Link
from gateway_service.engines.probe import TokenizerProbe, compare_tokenizers
from gateway_service.engines.profile import Profile, listed_models
from gateway_service.engines.sglang.profile import read_sglang
from gateway_service.engines.vllm.profile import read_vllm


async def read_profile(link: Link, probe: TokenizerProbe | None) -> Profile:
    model = next(iter(await listed_models(link)), None)
    if model and model.owned_by == "vllm":
        profile = await read_vllm(link, model)
    else:
        profile = await read_sglang(link, model)
    if probe and profile.has_tokenizer:
        await compare_tokenizers(link, probe)
    return profile
