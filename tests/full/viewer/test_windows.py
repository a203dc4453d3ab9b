"""Narrow and low windows."""

import pytest
from playwright.async_api import expect

from client_sdk import Batch
from client_sdk.records import VersionSpan, Vocabulary
from tests.full.viewer.browsers import follow, press
from tests.viewer.batches import VOCABULARY, episode, timed_row, with_every_extra

SIZES = [(1360, 800), (900, 700), (700, 500), (400, 700), (400, 320), (1200, 300)]
# Whether each corner of the element, or of the start of its text, is what a reader sees at that spot.
IS_SEEN = """(element, characters) => {
    const range = document.createRange();
    if (characters) {
        range.setStart(element.firstChild, 0);
        range.setEnd(element.firstChild, characters);
    }
    const { left, right, top, bottom } = (characters ? range : element).getBoundingClientRect();
    const corners = [left + 3, right - 3].flatMap((x) => [[x, top + 3], [x, bottom - 3]]);
    return corners.every(([x, y]) => element.contains(document.elementFromPoint(x, y)));
}"""
SCROLLS_SIDEWAYS = """() => [document.documentElement, document.querySelector("main")].some(
    (element) => element.scrollWidth > element.clientWidth,
)"""


def crowded(error):
    """An episode with all that can take room, whose every token has long facts."""
    turns = [(3 * n, 1, "a_tool_with_a_long_name" * 3) for n in range(30)]
    row = with_every_extra(timed_row("main", *turns, agent="an agent with a long name " * 3))
    for turn in row.turns:
        turn.weight_versions = [
            VersionSpan("checkpoints/run-2026-10-01/global_step_1200", turn.start, turn.end)
        ]
    fields = {"status": "failed", "stop_reason": "context_overflow", "incidents": {"context_overflow": 1}}
    one = episode(row, error=error, main_guessed=True, model_seconds=30.0, other_seconds=60.0, **fields)
    return Batch([one], Vocabulary(dict.fromkeys(VOCABULARY.pieces, " a_rather_long_token_of_code")))


@pytest.mark.parametrize(("width", "height"), SIZES)
async def test_the_error_and_a_tokens_facts_are_in_sight(page, show, width, height):
    await page.set_viewport_size({"width": width, "height": height})
    batch = crowded("ValueError: " + "x" * 500 + "\n  a frame" * 5000)
    for fragment in ("as=messages&token=100", "token=100"):
        await show(batch, f"episode=0&{fragment}")
        assert await page.locator("pre.error").evaluate(IS_SEEN, len("ValueError"))
        assert not await page.evaluate(SCROLLS_SIDEWAYS)
    for key in ("s", "End"):
        await press(page, key)
        for part in await page.locator(".status > *, .cursor").all():
            assert await part.evaluate(IS_SEEN), await part.text_content()
    await expect(page.locator(".status")).to_contain_text("global_step_1200 response_ids[117]")
    await page.locator(".cursor").hover()
    await expect(page.locator(".tip")).to_be_in_viewport(ratio=1)
    for part in (".node[aria-selected=true]", "aside .panel:last-child dd", ".bar button"):
        await page.locator(part).last.scroll_into_view_if_needed()
        await expect(page.locator(part).last).to_be_in_viewport(ratio=0.9)


@pytest.mark.parametrize("width", [900, 420])
async def test_f_brings_the_forks_card_into_view(page, show, story, width):
    await page.set_viewport_size({"width": width, "height": 850})
    await show(story, "episode=0")
    await expect(page.locator(".cursor")).to_be_visible()
    for _ in range(3):
        await press(page, "f")
        assert await page.locator(".fork-card h3").first.evaluate(IS_SEEN)
        await expect(page.locator(".fork-card").first).to_be_in_viewport(ratio=0.5)


async def test_the_next_episode_opens_at_its_error_too(page, show):
    await page.set_viewport_size({"width": 400, "height": 320})
    batch = crowded("KeyError")
    batch.episodes += crowded("OSError").episodes
    await show(batch, "episode=0")
    await press(page, "End")
    await expect(page.locator("pre.error")).not_to_be_in_viewport()
    await follow(page, "episode=1")
    await expect(page.locator("pre.error", has_text="OSError")).to_be_in_viewport(ratio=1)


async def test_a_long_error_can_be_read_to_its_end_by_keyboard(page, show):
    await show(crowded("a frame\n" * 1000), "episode=0")
    await page.locator("pre.error").press("End")
    await expect(page.locator("pre.error .more")).to_be_in_viewport()


async def test_the_error_of_an_episode_with_no_rows_is_at_the_top(page, show):
    await page.set_viewport_size({"width": 400, "height": 320})
    batch = crowded("OSError\n" * 1000)
    batch.episodes[0].trajectories = []
    await show(batch, "episode=0")
    assert await page.locator("pre.error").evaluate(IS_SEEN, len("OSError"))
    await page.locator("aside, .panel").last.scroll_into_view_if_needed()
    await expect(page.locator(".panel").last).to_be_in_viewport()
