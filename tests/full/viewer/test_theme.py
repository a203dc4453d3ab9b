import pytest
from playwright.async_api import expect

from client_sdk.viewer import save_html
from tests.full.viewer.browsers import launch, press

BACKGROUNDS = {"light": "rgb(255, 255, 255)", "dark": "rgb(21, 23, 28)"}


@pytest.mark.parametrize(("system", "other"), [("light", "dark"), ("dark", "light")])
async def test_the_theme_is_the_systems_until_it_is_switched(browser_name, story, tmp_path, system, other):
    save_html(story, tmp_path / "page.html")
    async with launch(browser_name, dark=system == "dark") as browser:
        page = await browser.new_page(color_scheme=system)
        await page.goto((tmp_path / "page.html").as_uri())
        await expect(page.get_by_role("searchbox")).to_be_visible()
        await expect(page.locator("body")).to_have_css("background-color", BACKGROUNDS[system])
        await press(page, "t", "?")
        await expect(page.locator("body")).to_have_css("background-color", BACKGROUNDS[other])
        await expect(page.get_by_role("dialog")).to_contain_text("Light or dark")
