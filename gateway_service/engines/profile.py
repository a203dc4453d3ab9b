"""Asks a worker what it is. The answers can hold keys, so only named fields are read."""

import re
from collections.abc import Sequence
from contextlib import aclosing
from typing import TypeVar

import msgspec
from msgspec import Struct

from gateway_service.engines.base import EngineApi, EngineInfo, Generation
from gateway_service.engines.failures import Unfit, refusal
from gateway_service.engines.link import Link
from gateway_service.engines.sglang import SGLang
from gateway_service.engines.vllm import Vllm
from gateway_service.errors import InvalidRequest

T = TypeVar("T")

TRUNCATES = "runs with --allow-auto-truncate, which cuts prompts in silence. Start it without"


class TokenizerProbe(Struct, frozen=True):
    """A text, and its ids by the gateway's tokenizer with no special tokens added."""

    text: str
    ids: Sequence[int]


class Profile(Struct, frozen=True):
    api: EngineApi
    info: EngineInfo
    has_tokenizer: bool = True
    is_router: bool = False

    def refuse_unsupported(self, generation: Generation) -> None:
        if not self.has_tokenizer:
            cause = "the engine runs with --skip-tokenizer-init"
            if generation.sampling.stop:
                raise InvalidRequest(f"`stop`: stop strings cannot be used, since {cause}.", "stop")
            if generation.json_schema is not None:
                raise InvalidRequest(f"A JSON schema cannot be enforced, since {cause}.", "response_format")
        if self.is_router and generation.sampling.logit_bias:
            raise InvalidRequest("`logit_bias` cannot be used: the engine's router drops it.", "logit_bias")


class _Model(Struct):
    owned_by: str | None = None
    root: str | None = None
    max_model_len: int | None = None


class _Models(Struct):
    data: list[_Model] = []


class _Settings(Struct):
    tokenizer_path: str | None = None
    model_path: str | None = None
    max_req_input_len: int | None = None
    allow_auto_truncate: bool | None = None
    skip_tokenizer_init: bool | None = None


class _Tokens(Struct):
    tokens: list[int]


async def read_profile(link: Link, probe: TokenizerProbe | None) -> Profile:
    models = await _ask(link, "/v1/models", _Models)
    model = models.data[0] if models and models.data else None
    if model and model.owned_by == "vllm":
        profile = await _vllm(link, model)
    else:
        profile = await _sglang(link, model)
    if probe and profile.has_tokenizer:
        await _compare_tokenizers(link, probe)
    return profile


async def _sglang(link: Link, model: _Model | None) -> Profile:
    server = await _ask(link, "/server_info", _Settings)
    settings = server or await _ask(link, "/get_model_info", _Settings)
    if settings is None and model is None:
        raise Unfit("does not answer as SGLang or vLLM does. Check the URL")
    settings = settings or _Settings()
    if settings.allow_auto_truncate:
        raise Unfit(TRUNCATES)
    room = model.max_model_len if model else None
    if settings.max_req_input_len:
        # Unlike the model's own limit, this one counts the size of the KV cache.
        room = settings.max_req_input_len + 6
    room = room or await _limit_by_asking_too_much(link)
    info = EngineInfo(model=settings.tokenizer_path or settings.model_path, context_length=room)
    return Profile(SGLang(), info, has_tokenizer=not settings.skip_tokenizer_init, is_router=server is None)


async def _limit_by_asking_too_much(link: Link) -> int | None:
    """A router hides its workers' settings, but passes on their refusals."""
    body = {"input_ids": [0], "sampling_params": {"max_new_tokens": 2**30}, "stream": True}
    answer = ""
    try:
        async with aclosing(link.events(SGLang.path, msgspec.json.encode(body), {})) as reads:
            async for events in reads:
                if answer := b"".join(events).decode(errors="replace"):
                    break
    except InvalidRequest as refused:
        answer = str(refused)
    if limit := re.search(r"context length is (\d+)", answer):
        return int(limit[1])
    if re.search(r'"output_ids": ?\[\d', answer):
        raise Unfit(TRUNCATES)
    return None


async def _vllm(link: Link, model: _Model) -> Profile:
    status, _ = await link.call(Vllm.path, b"{}")
    if status in (403, 404):
        raise Unfit(f"is vLLM without the route {Vllm.path}. Start it with --enable-scale-out")
    return Profile(Vllm(), EngineInfo(model=model.root, context_length=model.max_model_len))


async def _compare_tokenizers(link: Link, probe: TokenizerProbe) -> None:
    body = msgspec.json.encode({"prompt": probe.text, "add_special_tokens": False})
    theirs = await _ask(link, "/tokenize", _Tokens, body)
    if theirs and theirs.tokens != list(probe.ids):
        raise Unfit("has another tokenizer than the gateway. Give --model the model that the engine runs")


async def _ask(link: Link, path: str, shape: type[T], body: bytes | None = None) -> T | None:
    """None where the worker has no such route. One that cannot answer now must be asked again."""
    status, reply = await link.call(path, body)
    if status in (401, 408, 429) or status >= 500:
        raise refusal(status, "")
    try:
        return msgspec.json.decode(reply, type=shape) if status == 200 else None
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
