"""The system's Chromium and Firefox, headless."""

import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect

PROGRAMS = {
    "chromium": ("chromium", "chromium-browser", "google-chrome"),
    "firefox": ("firefox", "firefox-esr"),
}
# No name resolves, so a browser can reach only loopback addresses and files.
FLAGS = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
PREFERENCES = {"network.dns.disabled": True}
WINDOW = {"width": 1360, "height": 800}


@asynccontextmanager
async def launch(name, *, dark=False):
    """`dark` is for Firefox, whose colour scheme Playwright cannot set for a page."""
    if not (path := next(filter(None, map(shutil.which, PROGRAMS[name])), None)):
        raise RuntimeError(f"{name} is not on the PATH. `make test-viewer` installs it.")
    async with async_playwright() as playwright:
        if name == "chromium":
            browser = await playwright.chromium.launch(executable_path=path, args=FLAGS)
        else:
            # This channel drives a stock Firefox, in place of Playwright's own patched build.
            preferences = PREFERENCES | {"ui.systemUsesDarkTheme": int(dark)}
            browser = await playwright.firefox.launch(
                channel="moz-firefox", executable_path=path, firefox_user_prefs=preferences
            )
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


async def listed(page, *keys):
    """Waits until the list has just these lines, by their first cells."""
    await expect(column(page, 1)).to_have_text([str(key) for key in keys])
