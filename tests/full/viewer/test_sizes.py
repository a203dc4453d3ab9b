from playwright.async_api import expect

from client_sdk import Batch
from tests.full.viewer.browsers import column, press
from tests.viewer.batches import VOCABULARY, episode, long_row, many_episodes

MOST_ELEMENTS = 3000


async def assert_small(page):
    assert await page.locator("*").count() < MOST_ELEMENTS


async def test_a_row_of_100_000_tokens(page, show):
    row = long_row(1000, 50, 50)
    await show(Batch([episode(row)], VOCABULARY), "episode=0&token=50000")
    await expect(page.locator(".cursor[data-position='50000']")).to_be_in_viewport()
    await assert_small(page)
    await press(page, "End")
    await expect(page.locator(".cursor[data-position='99999']")).to_be_in_viewport()
    await expect(page.locator(".node[aria-selected=true] b")).to_have_text("1000")
    await page.get_by_label("Tokens").hover()
    for distance in (-100, -3000, 300):
        await page.mouse.wheel(0, distance)
        positions = await page.locator("[data-position]").evaluate_all(
            "all => all.map(t => +t.dataset.position)"
        )
        assert positions == list(range(positions[0], positions[-1] + 1))
    await press(page, "m")
    await expect(page.locator("[data-message='1999']")).to_be_in_viewport()
    await assert_small(page)
    await page.get_by_text("Show earlier").click()
    numbers = await page.locator(".message header > :first-child").all_text_contents()
    assert numbers == [str(number) for number in range(1849, 2000)]


async def test_a_long_message_comes_in_parts_and_loses_nothing(page, show):
    row, text = long_row(1, 2, 2), "a" + "😀" * 4000 + "z"
    row.messages = [{"role": "tool", "content": text}]
    await show(Batch([episode(row)], VOCABULARY), "episode=0&as=messages")
    await page.get_by_text("more characters").click()
    assert await page.locator(".message pre").text_content() == text


async def test_a_list_of_10_000_episodes(page, show):
    await show(many_episodes(10_000))
    await expect(page.locator(".count")).to_have_text("10,000 episodes")
    await press(page, "End")
    await expect(column(page, 1).last).to_have_text("9999")
    await expect(column(page, 1).last).to_be_in_viewport()
    await assert_small(page)
    await press(page, "/", *"reward=0.37", "Enter", "End", "Enter")
    await expect(page.locator(".overview")).to_contain_text("Episode 9937okreward0.370")
    await press(page, "g")
    await expect(page.locator(".count")).to_have_text("1,250 groups")
    await assert_small(page)
