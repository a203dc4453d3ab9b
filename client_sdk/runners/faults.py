"""What a runner's error says of who is at fault. HTTP clients are known by shape: few are dependencies."""

import re
import traceback
from collections.abc import Iterator, Mapping
from urllib.error import URLError
from urllib.parse import urlsplit
from urllib.request import Request

import aiohttp

from client_sdk.errors import InfrastructureError
from client_sdk.records import FAULT_HEADER, Session

UNAVAILABLE = (429, 502, 503, 504)

# asyncio and aiohttp have no type for this. Whole messages, since an error may quote the policy's output.
WRONG_LOOP = re.compile(
    r"Task <.*> got Future <.*> attached to a different loop"
    r"|<.*> is bound to a different event loop"
    r"|The future belongs to a different loop than the one specified as the loop argument"
    r"|Non-thread-safe operation invoked on an event loop other than the current one"
    r"|Timeout context manager should be used inside a task"
)

Address = tuple[str | None, int | None]


def is_infrastructure(error: BaseException, session: Session | None) -> bool:
    """Signs that an agent's own tool could give count only in the outermost error."""
    if not _is_agents_fault(error) and (isinstance(error, ConnectionError) or _is_unavailable(error)):
        return True
    return any(_shows_outage(one, session) for one in _with_causes(error) if not _is_agents_fault(one))


def used_another_loop(error: BaseException) -> bool:
    """Whether it came of an object that belongs to another event loop."""
    return any(
        type(one) in (RuntimeError, ValueError) and WRONG_LOOP.fullmatch(str(one))
        for one in _with_causes(error)
    )


def _with_causes(error: BaseException) -> Iterator[BaseException]:
    waiting, seen = [error], set()
    while waiting:
        one = waiting.pop()
        if id(one) not in seen:
            seen.add(id(one))
            yield one
            if isinstance(one, BaseExceptionGroup):
                waiting += one.exceptions
            if one.__cause__ is not None:
                waiting.append(one.__cause__)


def _shows_outage(error: BaseException, session: Session | None) -> bool:
    if isinstance(error, InfrastructureError) or _is_named(error, "APIConnectionError"):
        return True
    if _is_named(error, "APIStatusError"):
        return _is_unavailable(error)
    if _is_from_gemini_client(error):
        return _is_unavailable_to_gemini(error) or _is_of_transport(error)
    return session is not None and _unreached(error) == _address_of(session.base_url)


def _is_from_gemini_client(error: BaseException) -> bool:
    """It lets its HTTP library's errors through, where the other two vendors' clients wrap them."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") == "google.genai._api_client" for frame, _ in frames)


def _is_unavailable_to_gemini(error: BaseException) -> bool:
    """An error inside a stream has a `code` too, but only the session knows whose fault that one is."""
    has_begun = getattr(getattr(error, "response", None), "status_code", None) == 200
    return getattr(error, "code", None) in UNAVAILABLE and not has_begun


def _is_of_transport(error: BaseException) -> bool:
    of_aiohttp = aiohttp.ClientConnectionError | aiohttp.ClientPayloadError | TimeoutError
    return isinstance(error, of_aiohttp) or _is_named(error, "TransportError")


def _unreached(error: BaseException) -> Address | None:
    """Where a client could not connect. Not where it was cut off, as an oversize body can bring about."""
    if isinstance(error, aiohttp.ClientConnectorError):
        return error.host, error.port
    if isinstance(error, URLError) and isinstance(error.reason, OSError):
        if isinstance(error.reason, BrokenPipeError | ConnectionResetError):
            return None
        # urllib's error has no address, but the frame that raised it has the request.
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        request = frames[-1].f_locals.get("req") if frames else None
        return _address_of(request.full_url) if isinstance(request, Request) else None
    from_httpx = _is_named(error, "ConnectError", "ConnectTimeout")
    from_requests = _is_named(error, "ConnectionError") and _is_named(
        next(iter(error.args), None), "MaxRetryError"
    )
    if from_httpx or from_requests:
        # httpx's property `request` raises where there is none.
        request = vars(error).get("_request") or vars(error).get("request")
        return _address_of(str(getattr(request, "url", "")))
    return None


def _address_of(url: str) -> Address | None:
    try:
        parts = urlsplit(url)
        return parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return None


def _is_agents_fault(error: BaseException) -> bool:
    headers = getattr(getattr(error, "response", None), "headers", None)
    return isinstance(headers, Mapping) and headers.get(FAULT_HEADER) == "agent"


def _is_unavailable(error: BaseException) -> bool:
    return getattr(error, "status_code", None) in UNAVAILABLE


def _is_named(error: object, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(error).__mro__)
