"""What is known of an SGLang worker, or of a router before some."""

import asyncio

from gateway_service.engines.base import EngineInfo
from gateway_service.engines.broken_routes import BROKEN, BrokenRoutes
from gateway_service.engines.failures import ENABLE_LORA, Unfit, refusal
from gateway_service.engines.link import Link
from gateway_service.engines.profile import ListedModel, Profile, raise_unless_answered
from gateway_service.engines.sglang import trials
from gateway_service.engines.sglang.api import SGLang
from gateway_service.engines.sglang.settings import Settings, read_settings

PAUSED = 503
SOME_TEXT = b'{"prompt":"Hello"}'
SECONDS_BEFORE_ASKING_AGAIN = (0.05, 0.2)
DROPS_ADAPTERS = "Its router drops `lora_path`: give the gateway the workers' own URLs"


async def read_sglang(link: Link, model: ListedModel | None) -> Profile:
    status, reply = await _call_until_sure(link, "/server_info")
    if status == BROKEN:
        return await _read_without_settings(link, model)
    if settings := read_settings(status, reply):
        return await _read_worker(link, model, settings)
    return await _read_router(link, model)


async def _read_worker(link: Link, model: ListedModel | None, settings: Settings) -> Profile:
    settings.refuse_unfit()
    room = settings.context_length(model.max_model_len if model else None)
    # Adaptive drafts can be longer than the flags say.
    if room is None or settings.speculative_adaptive:
        room = _least(room, (await trials.find_limit(link)).context_length)
    ready_path, is_deterministic = await _ready_path(link, model), settings.enable_deterministic_inference
    is_old = (settings.version or "").startswith("0.")
    # The embedded engine names no owner, and refuses a `stream_interval`.
    is_embedded = model is not None and model.owned_by is None
    return Profile(
        SGLang(needs_seeds=bool(is_deterministic), may_gather=not (is_old or is_embedded)),
        _info(settings, room),
        ready_path=ready_path,
        has_tokenizer=not settings.skip_tokenizer_init,
        takes_min_p=not (is_deterministic and is_old),
        adapter_remedy=None if settings.enable_lora else ENABLE_LORA,
        image_remedy=settings.image_remedy(),
        is_set_for_images=not settings.image_remedy(),
        record_remedies=settings.record_remedies(),
        largest_mask=settings.sampling_mask_max_tokens,
    )


async def _read_without_settings(link: Link, model: ListedModel | None) -> Profile:
    """verl starts SGLang in a way that breaks /server_info, and by default with no tokenizer."""
    settings = read_settings(*await link.call("/get_model_info"))
    if settings is None or model is None:
        raise refusal(BROKEN, "")
    settings.refuse_unfit()
    broken: dict[str, bytes | None] = {"/server_info": None}
    status, _ = await _call_until_sure(link, "/tokenize", SOME_TEXT)
    if status == BROKEN:
        broken["/tokenize"] = SOME_TEXT
    else:
        raise_unless_answered(status)
    room = _least(model.max_model_len, (await trials.find_limit(link)).context_length)
    return Profile(
        SGLang(needs_seeds=True),
        _info(settings, room),
        ready_path=await _ready_path(link, model),
        has_tokenizer=status != BROKEN,
        broken_routes=BrokenRoutes(broken),
    )


async def _read_router(link: Link, model: ListedModel | None) -> Profile:
    settings = read_settings(*await link.call("/get_model_info"))
    if settings is None and model is None:
        raise Unfit("does not answer as SGLang or vLLM does. Check the URL")
    settings = settings or Settings()
    settings.refuse_unfit()
    limit = await trials.find_limit(link)
    # Versions 0.5 ignore a seed that they do not need. From 1.0, it puts the batch on a slower sampler.
    needs_seeds = not (limit.has_new_wording and await trials.samples_at_random(link))
    return Profile(
        SGLang(needs_seeds=needs_seeds, may_gather=limit.has_new_wording),
        _info(settings, _least(model.max_model_len if model else None, limit.context_length)),
        ready_path="/v1/models" if model else "/health",
        is_router=True,
        adapter_remedy=None if await trials.passes_adapters_on(link) else DROPS_ADAPTERS,
    )


async def _ready_path(link: Link, model: ListedModel | None) -> str:
    """Versions 0.5 have no /ready. Their /health samples, which kills a worker that has freed its memory."""
    status, _ = await link.call("/ready")
    if status != PAUSED:
        raise_unless_answered(status)
    return "/v1/models" if status == 404 and model else "/ready"


async def _call_until_sure(link: Link, path: str, body: bytes | None = None) -> tuple[int, bytes]:
    """Tells a route that is broken from one that fails for a moment."""
    for seconds in SECONDS_BEFORE_ASKING_AGAIN:
        status, reply = await link.call_apart(path, body)
        if status != BROKEN:
            return status, reply
        await asyncio.sleep(seconds)
    return await link.call_apart(path, body)


def _info(settings: Settings, context_length: int | None) -> EngineInfo:
    return EngineInfo(model=settings.tokenizer_path or settings.model_path, context_length=context_length)


def _least(*lengths: int | None) -> int | None:
    return min(filter(None, lengths), default=None)
