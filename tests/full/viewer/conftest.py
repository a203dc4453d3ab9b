import pytest
from playwright.async_api import expect

from client_sdk.viewer import save_html
from tests.full.viewer.browsers import PROGRAMS, WINDOW, launch, visit
from tests.full.viewer.story import record_batch

expect.set_options(timeout=30_000)


@pytest.fixture(scope="session", params=PROGRAMS)
def browser_name(request):
    return request.param


@pytest.fixture(scope="session")
async def browser(browser_name):
    async with launch(browser_name) as browser:
        yield browser


@pytest.fixture(scope="session")
async def story(start_gateway):
    async with start_gateway("qwen3") as gateway:
        return await record_batch(gateway)


@pytest.fixture
async def page(browser):
    """A script error or a breach of the page's policy fails the test."""
    page, problems = await browser.new_page(viewport=WINDOW), []
    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on("console", lambda line: "Failed to load resource" in line.text or problems.append(line.text))
    yield page
    await page.close()
    assert problems == []


@pytest.fixture
def show(page, tmp_path):
    async def show(batch, fragment="", **options):
        save_html(batch, tmp_path / "page.html", **options)
        await visit(page, f"{(tmp_path / 'page.html').as_uri()}#{fragment}")
        await expect(page.locator(".bar nav")).to_be_visible()

    return show
