"""The system's Chromium, headless."""

import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome")
# No name resolves, so the browser can reach only loopback addresses and files.
FLAGS = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
WINDOW = {"width": 1360, "height": 800}


@asynccontextmanager
async def chromium():
    if not (path := next(filter(None, map(shutil.which, NAMES)), None)):
        raise RuntimeError("Chromium is not on the PATH. `make test-viewer` installs it.")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=FLAGS)
        try:
            yield browser
        finally:
            await browser.close()


async def press(page, *keys):
    for key in keys:
        await page.keyboard.press(key)


async def visit(page, url):
    """Loads the page anew. A `goto` that changes only the fragment can lose to the page's own URL update."""
    await page.goto("about:blank")
    await page.goto(url)


async def follow(page, fragment):
    await page.evaluate("(fragment) => { location.hash = fragment; }", fragment)


def column(page, number):
    """The cells of a table's column, counted from 1."""
    return page.locator(f"a.tr > :nth-child({number})")
