from urllib.parse import urlencode

import pytest
from playwright.async_api import expect

from client_sdk import Batch
from client_sdk.records import Vocabulary
from tests.full.viewer.browsers import follow
from tests.viewer.batches import CONTROLS, MARKUP, episode, long_row, with_text_everywhere

SPELLED_OUT = "U+202Egnp.exeU+2066 U+0000 U+001B[31mU+000D U+200B U+00A0 U+2028 U+E0041"
VIEWS = {
    "": "[title^='metrics/']",
    "list=groups": ".chip",
    "group=0": ".column .call",
    "episode=0": ".wait.tools",
    "episode=0&as=messages": ".current .call",
}
ALL_TEXT = """() => [
    document.title,
    document.querySelector(".bar").textContent,
    document.querySelector("main").textContent,
    ...Array.from(document.querySelectorAll("[title]"), (element) => element.title),
].join(" ")"""


@pytest.mark.parametrize(
    ("text", "shown"), [(MARKUP, MARKUP), (CONTROLS, SPELLED_OUT)], ids=["markup", "controls"]
)
async def test_text_stays_text_in_every_view(page, show, text, shown):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    await show(with_text_everywhere(text), title=text)
    for fragment, landmark in VIEWS.items():
        await follow(page, fragment)
        await expect(page.locator(landmark)).to_be_visible()
        assert shown in await page.locator("main").text_content()
        assert shown in await page.title()
        assert all(character.isprintable() for character in await page.evaluate(ALL_TEXT))
        await expect(page.locator("img, #made")).to_have_count(0)
    assert [url for url in requests if url.partition("#")[0] != page.url.partition("#")[0]] == []


@pytest.mark.parametrize("text", [MARKUP, CONTROLS], ids=["markup", "controls"])
async def test_the_address_and_the_filter_stay_text(page, show, text):
    await show(with_text_everywhere(text))
    quoted = text.replace('"', r"\"").replace("\r", r"\u{d}")
    places = [
        ({"filter": f'"{quoted}"=1'}, "No field"),
        ({"filter": f'reward="{quoted}"'}, "takes a number"),
        ({"filter": f'"metadata/{quoted}"=1'}, "The values here are"),
        ({"sort": text}, "Not sorted"),
        ({"episode": text}, "has no episode"),
        ({"sort": f"metadata/{text}"}, "Sort by"),
        ({"from": text, "group": text}, "has no group"),
    ]
    for params, said in places:
        await follow(page, urlencode(params))
        await expect(page.locator("main")).to_contain_text(said)
        assert all(character.isprintable() for character in await page.evaluate(ALL_TEXT))
        assert ("<b id=made>" if text == MARKUP else "U+202Egnp.exe") in await page.evaluate(ALL_TEXT)
        await expect(page.locator("img, #made")).to_have_count(0)


async def test_right_to_left_tokens_keep_their_order(page, show):
    row = long_row(1, 1, 3)
    row.response_ids = [0, 1, 2]
    await show(Batch([episode(row)], Vocabulary({0: "שלום", 1: " עולם", 2: " مرحبا"})), "episode=0")
    lefts = [
        (await token.bounding_box())["x"] for token in await page.locator(".tokens .trained .token").all()
    ]
    assert lefts[0] < lefts[1] < lefts[2]
