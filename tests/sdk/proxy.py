"""A client whose control requests pass through a proxy that a test commands."""

from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.test_utils import TestServer

from client_sdk import GatewayClient

ANSWER = web.RequestKey("answer", bytes)


@asynccontextmanager
async def client_through(gateway, mishap, **options):
    """Each control request reaches the gateway. `mishap(request)` may then give another answer.

    The body of the gateway's own is in `request[ANSWER]`.
    """

    async def relay(request):
        answer = await gateway.request(
            request.method,
            request.path_qs,
            await request.read() or None,
            headers={"Accept": request.headers["Accept"]},
        )
        request[ANSWER] = answer.body
        if (instead := mishap(request)) is not None:
            return instead
        return web.Response(
            body=answer.body, status=answer.status, content_type=answer.headers.get("Content-Type")
        )

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", relay)
    async with TestServer(app) as server, GatewayClient(str(server.make_url("")), **options) as client:
        yield client


def is_create(request):
    return (request.method, request.path) == ("POST", "/sessions")


def is_finalize(request):
    return request.path.endswith("/finalize")
