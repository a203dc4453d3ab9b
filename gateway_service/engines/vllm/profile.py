"""What a vLLM worker says of itself."""

from gateway_service.engines.base import EngineInfo
from gateway_service.engines.failures import Unfit
from gateway_service.engines.link import Link
from gateway_service.engines.profile import ListedModel, Profile
from gateway_service.engines.vllm.api import Vllm


async def read_vllm(link: Link, model: ListedModel) -> Profile:
    status, _ = await link.call(Vllm.path, b"{}")
    if status in (403, 404):
        raise Unfit(f"is vLLM without the route {Vllm.path}. Start it with --enable-scale-out")
    return Profile(
        Vllm(), EngineInfo(model=model.root, context_length=model.max_model_len), ready_path="/health"
    )
