"""The ASGI app, with the routes that need no key."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from client_sdk.viewer.page import Page
from gateway_service.errors import NotFound, Unavailable, WrongMethod
from gateway_service.http.admin import admin_routes
from gateway_service.http.agent import agent_routes
from gateway_service.http.exchange import Refusal, gateway_of
from gateway_service.http.load import Load
from gateway_service.protocols.registry import DEFAULT_PROTOCOL, protocol_of
from gateway_service.runtime.gateway import Gateway
from gateway_service.runtime.peer import Peer

# Of the requests that are read after their refusal.
REFUSED_REQUESTS = 64
REFUSED_BYTES = 2**28


def create_app(gateway: Gateway) -> Starlette:
    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[dict[str, object]]:
        settings = gateway.settings
        yield {
            "gateway": gateway,
            "load": Load(settings.max_requests, settings.max_in_flight_bytes),
            "refused_load": Load(REFUSED_REQUESTS, REFUSED_BYTES),
            # Our own server puts each connection's in its place.
            "peer": Peer(),
        }

    open_routes = [Route("/healthz", _alive), Route("/readyz", _ready), Route("/metrics", _metrics)]
    return Starlette(
        routes=[*agent_routes(), *admin_routes(), *_ui_routes(), *open_routes],
        exception_handlers={404: _no_route, 405: _wrong_method},
        lifespan=lifespan,
    )


async def _alive(request: Request) -> Response:
    if request.scope.get("is_draining") and request.scope["asks_for_notice"]:
        # The one status on which HAProxy sends no more requests, yet does not mark the replica down.
        return PlainTextResponse("draining\n", 404)
    return PlainTextResponse("ok\n")


async def _ready(request: Request) -> Response:
    gateway = gateway_of(request)
    try:
        if request.scope.get("is_draining"):
            raise Unavailable("This replica is draining.")
        await gateway.store.ping()
        if not await gateway.engines.ready():
            raise Unavailable("No engine is usable.")
    except Unavailable as error:
        return Refusal(request, DEFAULT_PROTOCOL, error)
    return PlainTextResponse("ok\n")


async def _metrics(request: Request) -> Response:
    gateway = gateway_of(request)
    gateway.metrics.healthy_engines.set(sum(worker.healthy for worker in gateway.engines.workers()))
    return Response(gateway.metrics.exposition(), media_type=CONTENT_TYPE_LATEST)


async def _no_route(request: Request, _: Exception) -> Response:
    protocol = protocol_of(request)
    hint = protocol.why_unserved(request) or (
        "OpenAI clients take the session's base_url. Anthropic and Gemini clients take it without /v1, "
        "as in anthropic_base_url and the SDK's gemini_base_url."
    )
    if not request.scope["path"].startswith(("/sessions/", "/v1")):
        hint = "Sessions are made at POST /sessions, and shown at /ui."
    return Refusal(request, protocol, NotFound(f"No route {request.scope['path'][:256]}. {hint}"))


async def _wrong_method(request: Request, _: Exception) -> Response:
    return Refusal(request, protocol_of(request), WrongMethod(f"This route does not take {request.method}."))


def _ui_routes() -> list[Route]:
    """The viewer's page holds no data: it asks for the admin key and calls the control routes."""
    page = Page(live=True)
    body = b"".join(page.html())
    headers = {
        "content-security-policy": f"{page.policy}; frame-ancestors 'none'",
        "cross-origin-opener-policy": "same-origin",
        "referrer-policy": "no-referrer",
        "x-content-type-options": "nosniff",
        "cache-control": "no-cache",
    }

    async def viewer(_: Request) -> Response:
        return HTMLResponse(body, headers=headers)

    return [Route("/ui", viewer), Route("/ui/", _without_slash)]


async def _without_slash(_: Request) -> Response:
    # Starlette's own redirect is absolute, and would lose a balancer's path prefix.
    return RedirectResponse("../ui")
