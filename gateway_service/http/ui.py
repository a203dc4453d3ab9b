"""The viewer. The page holds no data: it asks for the admin key and calls the control routes."""

from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from client_sdk.viewer.page import Page


def ui_routes() -> list[Route]:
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
