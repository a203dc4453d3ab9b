"""Learns from what SGLang does, where it does not say how it was started."""

import re
import secrets
from contextlib import aclosing
from typing import Any

import msgspec
from msgspec import Struct

from gateway_service.engines.failures import Unfit, message_in, refusal
from gateway_service.engines.link import Link
from gateway_service.engines.profile import raise_unless_answered
from gateway_service.engines.sglang.api import SGLang
from gateway_service.engines.sglang.settings import TRUNCATES
from gateway_service.errors import InvalidRequest, UnknownAdapter

PROMPT = [0]
TOO_MANY = 2**30


class Limit(Struct, frozen=True):
    context_length: int | None = None
    has_new_wording: bool = False
    """That of SGLang 1.0."""


async def find_limit(link: Link) -> Limit:
    """Asks for too much. SGLang refuses that before its scheduler sees it, so it may be asleep."""
    answer = await _first_answer(link, _request({"max_new_tokens": TOO_MANY}, stream=True))
    if limit := re.search(r"context length (is|of) (\d+)", answer):
        total = re.search(r"(?:total of|too long:) (\d+)", answer)
        draft_tokens = max(0, int(total[1]) - len(PROMPT) - TOO_MANY) if total else 0
        return Limit(int(limit[2]) - draft_tokens, has_new_wording=limit[1] == "is")
    if _first_id(answer) is not None:
        raise Unfit(TRUNCATES)
    return Limit()


async def passes_adapters_on(link: Link) -> bool:
    """No answer says which adapter it came from. But a worker refuses a made-up name, if that reaches it."""
    body = _request({"max_new_tokens": 0}, lora_path=secrets.token_hex(16))
    status, reply = await link.call(SGLang.path, body)
    raise_unless_answered(status)
    return isinstance(refusal(status, message_in(reply)), UnknownAdapter)


async def samples_at_random(link: Link) -> bool:
    """At this temperature, two tokens are equal only if they had the same seed."""
    body = _request({"max_new_tokens": 1, "temperature": 1000, "top_k": -1, "top_p": 1, "min_p": 0})
    replies = [await link.call(SGLang.path, body) for _ in range(2)]
    first, second = (_first_id(reply.decode(errors="replace")) for _, reply in replies)
    return None not in (first, second) and first != second


def _request(sampling: dict[str, Any], **fields: Any) -> bytes:
    return msgspec.json.encode({"input_ids": PROMPT, "sampling_params": sampling, **fields})


async def _first_answer(link: Link, body: bytes) -> str:
    try:
        async with aclosing(link.events(SGLang.path, body, {})) as reads:
            async for events in reads:
                if events:
                    return str(events[0], errors="replace")
    except InvalidRequest as refused:
        return str(refused)
    return ""


def _first_id(answer: str) -> int | None:
    match = re.search(r'"output_ids": ?\[(\d+)', answer)
    return int(match[1]) if match else None
