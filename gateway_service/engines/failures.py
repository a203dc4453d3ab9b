"""An engine's refusals, as errors that a caller may see."""

import re

import msgspec

from gateway_service.errors import CannotRecord, ContextOverflow, EngineFault, InvalidRequest, UnknownAdapter

_OVERFLOWS = (
    r"context length (?:is|of) (?P<limit>\d+) tokens.*(?:total of|contains)(?: at least)? (?P<tokens>\d+)",
    r"[(\s](?P<tokens>\d+)(?: tokens)?\) (?:exceeds|is longer than) the \D+(?P<limit>\d+)",
)
_LORA_IS_OFF = r"LoRA adapter '(.*)' was requested, but LoRA is not enabled"
_MISSING_ADAPTERS = (
    r"LoRA adapters? (?:that has never been|are not) loaded: (.*)",
    r"LoRA adapter (.*) was loaded from tensors and is no longer loaded",
    r"Failed to implicitly load LoRA adapter (.*?): ",
)
# How vLLM up to 0.30 fails to write a NaN logprob, with the status 400.
_NAN_IN_JSON = "Out of range float values"
ENABLE_LORA = "Start SGLang with --enable-lora"


class WorkerFailure(Exception):
    """This worker did not answer; another may. The message goes on from the words "The engine"."""


class Interrupted(WorkerFailure):
    """The same worker may well answer if it is asked again."""


class Overloaded(Interrupted):
    """It has no room for the request, or a balancer in front of it says so."""


class Unfit(WorkerFailure):
    """The worker runs, but with settings that the gateway cannot work with."""


class Refused(InvalidRequest):
    """By the engine itself, for a cause that the gateway does not know."""


def refusal(status: int, message: str) -> Exception:
    if message.startswith(_NAN_IN_JSON):
        return EngineFault("The engine's logprobs are NaN.")
    if status in (400, 413, 422):
        if message.startswith("Sampling support exceeds"):
            remedy = "Ties made a set larger than --sampling-mask-max-tokens: raise that, or lower `top_k`"
            return CannotRecord("sampling_mask", remedy)
        return _missing_adapter(message[:1000]) or _invalid(message[:1000])
    if status == 404 and (model := re.match(r"The model `(.*)` does not exist", message)):
        return UnknownAdapter(model[1])
    if status == 401:
        return Unfit(
            "refuses the gateway's key. Set --engine-api-key to the engine's --api-key, "
            "and see that the URL is an engine's and not a gateway's"
        )
    if status in (408, 429, 502, 503, 504):
        kind = Overloaded if status in (429, 503) else Interrupted
        return kind(f"is too busy or is restarting (status {status})")
    return WorkerFailure(f"failed with status {status}")


def message_in(body: bytes) -> str:
    try:
        value = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return body.decode(errors="replace")
    for key in ("error", "message", "detail"):
        value = value.get(key, value) if isinstance(value, dict) else value
    return str(value)


def _missing_adapter(message: str) -> UnknownAdapter | None:
    if match := re.search(_LORA_IS_OFF, message):
        return UnknownAdapter(match[1], ENABLE_LORA)
    for pattern in _MISSING_ADAPTERS:
        if match := re.search(pattern, message):
            return UnknownAdapter(match[1])
    return None


def _invalid(message: str) -> InvalidRequest:
    for pattern in _OVERFLOWS:
        if match := re.search(pattern, message):
            return ContextOverflow(int(match["tokens"]), int(match["limit"]))
    words = message.strip().partition("\n")[0][:300].split()
    without_paths = " ".join("[path]" if "/" in word or "\\" in word else word for word in words)
    return Refused(f"The engine refused the request: {without_paths}")
