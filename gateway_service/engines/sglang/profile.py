"""What an SGLang worker, or a router before some, says of itself."""

import re
from contextlib import aclosing

import msgspec
from msgspec import Struct

from gateway_service.engines.base import EngineInfo
from gateway_service.engines.failures import Unfit
from gateway_service.engines.link import Link
from gateway_service.engines.profile import ListedModel, Profile, ask
from gateway_service.engines.sglang.api import SGLang
from gateway_service.errors import InvalidRequest

TRUNCATES = "runs with --allow-auto-truncate, which cuts prompts in silence. Start it without"


class _Settings(Struct):
    tokenizer_path: str | None = None
    model_path: str | None = None
    max_req_input_len: int | None = None
    allow_auto_truncate: bool | None = None
    skip_tokenizer_init: bool | None = None


async def read_sglang(link: Link, model: ListedModel | None) -> Profile:
    server = await ask(link, "/server_info", _Settings)
    settings = server or await ask(link, "/get_model_info", _Settings)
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
    return Profile(
        SGLang(),
        info,
        ready_path="/ready" if server else "/health",
        has_tokenizer=not settings.skip_tokenizer_init,
        is_router=server is None,
    )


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
