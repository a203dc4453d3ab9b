"""What is known of a worker. Its answers can hold keys, so only named fields are read."""

from typing import TypeVar

import msgspec
from msgspec import Struct

from client_sdk.records import Recordable
from gateway_service.engines.base import EngineApi, EngineInfo, Generation
from gateway_service.engines.broken_routes import BrokenRoutes
from gateway_service.engines.failures import refusal
from gateway_service.engines.link import Link
from gateway_service.errors import InvalidRequest, UnknownAdapter

T = TypeVar("T")


class Profile(Struct, frozen=True):
    api: EngineApi
    info: EngineInfo
    ready_path: str
    """A route that samples nothing, and gives 200 unless the worker is paused."""
    has_tokenizer: bool = True
    is_router: bool = False
    takes_min_p: bool = True
    adapter_remedy: str | None = None
    """Set where the worker can sample from no adapter at all: what to do about that."""
    record_remedies: dict[Recordable, str | None] = {}
    """For each that the worker's settings decide: None if it gives that, or else what to do."""
    largest_mask: int | None = None
    image_remedy: str | None = None
    """Set where the worker is known to take no images: what to do about that."""
    is_set_for_images: bool = False
    broken_routes: BrokenRoutes | None = None
    """If one of these mends, it had failed only for a while, and the profile must be read anew."""

    async def vet(self, link: Link, generation: Generation) -> None:
        """Refuses what the worker would answer wrongly. Some kinds of engine must be asked for that."""
        self.refuse_unsupported(generation)

    def refuse_unsupported(self, generation: Generation) -> None:
        if generation.adapter is not None and self.adapter_remedy:
            raise UnknownAdapter(generation.adapter, self.adapter_remedy)
        if generation.sampling.min_p and not self.takes_min_p:
            cause = "it stops this version of SGLang under --enable-deterministic-inference"
            raise InvalidRequest(f"`min_p` cannot be used: {cause}.", "min_p")
        if not self.has_tokenizer:
            cause = "the engine runs with --skip-tokenizer-init"
            if generation.sampling.stop:
                raise InvalidRequest(f"`stop`: stop strings cannot be used, since {cause}.", "stop")
            if generation.json_schema is not None:
                raise InvalidRequest(f"A JSON schema cannot be enforced, since {cause}.", "response_format")
        if self.is_router and generation.sampling.logit_bias:
            raise InvalidRequest("`logit_bias` cannot be used: the engine's router drops it.", "logit_bias")


class ListedModel(Struct):
    id: str | None = None
    parent: str | None = None
    owned_by: str | None = None
    root: str | None = None
    max_model_len: int | None = None


class _Models(Struct):
    data: list[ListedModel] = []


async def listed_models(link: Link) -> list[ListedModel]:
    """The base model comes first."""
    models = await ask(link, "/v1/models", _Models)
    return models.data if models else []


async def ask(link: Link, path: str, shape: type[T], body: bytes | None = None) -> T | None:
    """None where the worker has no such route."""
    return parse(*await link.call(path, body), shape)


def parse(status: int, reply: bytes, shape: type[T]) -> T | None:
    raise_unless_answered(status)
    try:
        return msgspec.json.decode(reply, type=shape) if status == 200 else None
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def raise_unless_answered(status: int) -> None:
    """A worker that cannot answer now must be asked again, and not be judged by that."""
    if status in (401, 408, 429) or status >= 500:
        raise refusal(status, "")
