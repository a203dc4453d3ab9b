from contextlib import asynccontextmanager

from aiohttp import test_utils, web
from playwright.async_api import expect
from structlog.testing import capture_logs

from tests.full.viewer.browsers import column, follow, press, visit
from tests.viewer.batches import MARKUP
from tools.support.gateway import user

KEY = "s3cret/+&=key"


@asynccontextmanager
async def balancer(gateway, prefix):
    """Serves the gateway under `prefix`, and nothing else."""

    async def forward(request):
        url = gateway.url + request.path_qs.removeprefix(prefix)
        async with gateway.http.get(url, headers=request.headers, allow_redirects=False) as answer:
            return web.Response(body=await answer.read(), status=answer.status, headers=answer.headers)

    app = web.Application()
    app.router.add_get(prefix + "/{path:.*}", forward)
    async with test_utils.TestServer(app) as server:
        yield str(server.make_url(prefix))


async def enter(page, key):
    await page.get_by_label("Admin key").fill(key)
    await press(page, "Enter")


async def test_the_key_opens_a_deep_link_under_a_prefix_and_is_in_no_url_or_log(page, start_gateway):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    async with start_gateway("qwen3", admin_key=KEY) as gateway, balancer(gateway, "/rl/one") as root:
        session = await gateway.session()
        gateway.say("Confidential")
        await session.chat([user("Hi")])
        with capture_logs() as logs:
            await visit(page, f"{root}/ui/#session={session.session_id}")
            await enter(page, "ключ")
            await expect(page.get_by_role("alert")).to_contain_text("outside ASCII")
            await enter(page, session.api_key)
            await expect(page.get_by_role("alert")).to_contain_text("refused")
            await expect(page.locator("main")).not_to_contain_text("Confidential")
            await enter(page, f" {KEY} ")
            await expect(page.locator(".node")).to_contain_text("Confidential")
            await page.reload()
            await expect(page.locator(".node")).to_contain_text("Confidential")
            await page.get_by_text("Forget key").click()
            await expect(page.get_by_label("Admin key")).to_be_focused()
    assert any(line.get("status") == 401 for line in logs)
    assert "s3cret" not in str([urls, page.url, logs, await page.context.storage_state()])
    assert all(url.startswith(f"{root}/") for url in urls)


async def test_the_list_has_every_page_of_sessions_with_the_newest_first(page, start_gateway):
    async with start_gateway("qwen3") as gateway:
        for number in range(2001):
            await gateway.session(session_id=f"s{number}", metadata={"note": MARKUP})
        await gateway.request("POST", "/sessions/s7/abort")
        await visit(page, f"{gateway.url}/ui")
        await expect(page.locator(".count")).to_have_text("2,001 sessions")
        await expect(column(page, 1).first).to_have_text("s2000")
        await expect(column(page, 8).first).to_have_text(f"note: {MARKUP}")
        await press(page, "/", *"status=aborted", "Enter", "Enter")
        await expect(page.locator("h1")).to_have_text("Session s7")


async def test_a_session_is_watched_and_never_closed(page, gateway, session):
    await page.clock.install()
    await visit(page, f"{gateway.url}/ui#session={session.session_id}")
    await expect(page.locator(".empty")).to_contain_text("No rows")
    gateway.say("Hello")
    await session.chat([user("Hi")])
    await page.clock.fast_forward(3000)
    await expect(page.locator(".note")).to_contain_text("1 new turn")
    await press(page, "r")
    await expect(page.locator(".cursor")).to_have_text("Hello")
    assert (await session.summary())["status"] == "active"
    await gateway.request("DELETE", session.path)
    await page.clock.fast_forward(3000)
    await expect(page.locator(".note")).to_contain_text("gone")
    await expect(page.locator(".cursor")).to_have_text("Hello")


async def test_failures_are_explained(page, start_gateway):
    async with start_gateway("qwen3") as gateway:
        await visit(page, f"{gateway.url}/ui#session=absent")
        message = (await gateway.request("GET", "/sessions/absent")).error["message"]
        await expect(page.get_by_role("alert")).to_have_text(message)
        await follow(page, "session=../engines")
        await expect(page.get_by_role("alert")).to_contain_text("not a session id")
    await press(page, "Escape")
    await expect(page.get_by_role("alert")).to_contain_text("does not answer")
