"""An engine's refusals, as errors that a caller may see."""

import re

import msgspec

from gateway_service.errors import ContextOverflow, InvalidRequest

_OVERFLOWS = (
    r"context length is (?P<limit>\d+) tokens.*(?:total of|contains)(?: at least)? (?P<tokens>\d+)",
    r"[(\s](?P<tokens>\d+)(?: tokens)?\) (?:exceeds|is longer than) the \D+(?P<limit>\d+)",
)


class WorkerFailure(Exception):
    """This worker did not answer; another may. The message goes on from the words "The engine"."""


class Interrupted(WorkerFailure):
    """The same worker may well answer if it is asked again."""


class Overloaded(Interrupted):
    """It has no room for the request, or a balancer in front of it says so."""


class Unfit(WorkerFailure):
    """The worker runs, but with settings that the gateway cannot work with."""


def refusal(status: int, message: str) -> Exception:
    if status in (400, 413, 422):
        return _invalid(message)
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


def _invalid(message: str) -> InvalidRequest:
    message = message[:1000]
    for pattern in _OVERFLOWS:
        if match := re.search(pattern, message):
            return ContextOverflow(int(match["tokens"]), int(match["limit"]))
    words = message.strip().partition("\n")[0][:300].split()
    without_paths = " ".join("[path]" if "/" in word or "\\" in word else word for word in words)
    return InvalidRequest(f"The engine refused the request: {without_paths}")
