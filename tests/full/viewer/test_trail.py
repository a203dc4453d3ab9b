import re

from playwright.async_api import expect

from tests.full.viewer.browsers import listed, press
from tests.viewer.batches import many_episodes
from tests.viewer.crowd import crowd


async def arrive(page, key, title):
    await press(page, key)
    await expect(page.locator("h1")).to_have_text(title)


async def reload(page):
    title = await page.locator("h1").text_content()
    await page.reload()
    await expect(page.locator("h1")).to_have_text(title)


def selected(page):
    return page.locator("a.tr[aria-current=true] > :first-child")


async def test_an_episode_leads_back_to_its_group_and_that_to_its_list(page, show):
    await show(many_episodes(32), "list=groups&filter=group>0&sort=-group")
    await press(page, "j")
    await arrive(page, "Enter", "Group 2")
    await press(page, "j", "j")
    await arrive(page, "Enter", "Episode 22")
    await reload(page)
    await arrive(page, "n", "Episode 21")
    await arrive(page, "Escape", "Group 2")
    await expect(page.get_by_role("link", name="Episode 21")).to_be_focused()
    await arrive(page, "Enter", "Episode 21")
    await page.locator(".bar nav").get_by_text("Group 2").click()
    await expect(page.locator("h1")).to_have_text("Group 2")
    await arrive(page, "n", "Group 1")
    await press(page, "Escape")
    await listed(page, 3, 2, 1)
    await expect(selected(page)).to_have_text("1")


async def test_a_group_leads_back_to_the_episode_that_was_compared_with_it(page, show):
    await show(many_episodes(32), "filter=reward>0.17 reward<0.21&sort=-episode")
    await press(page, "j")
    await arrive(page, "Enter", "Episode 19")
    compare = page.get_by_role("link", name="Compare with its group")
    await compare.click()
    await expect(page.locator(".column").get_by_role("link", name="Episode 19")).to_be_focused()
    await press(page, "k")
    await arrive(page, "Enter", "Episode 20")
    await reload(page)
    await expect(page.locator(".crumb")).to_have_text(["Episode 19", "Group 2"])
    await arrive(page, "p", "Episode 21")
    await compare.click()
    await expect(page.locator("h1")).to_have_text("Group 2")
    await arrive(page, "n", "Group 3")
    await arrive(page, "Escape", "Episode 19")
    await press(page, "Escape")
    await listed(page, 20, 19, 18)
    await expect(selected(page)).to_have_text("19")


async def test_a_list_keeps_its_place_sort_and_filter(page, show):
    await show(many_episodes(200), "filter=reward<0.5&sort=-episode")
    await press(page, "End", "PageUp", "j", "j")
    number = int(await selected(page).text_content())
    place = await selected(page).bounding_box()
    # A click by locator may scroll first.
    await page.mouse.click(place["x"] + 5, place["y"] + 5)
    await expect(page.locator("h1")).to_have_text(f"Episode {number}")
    await page.go_back()
    await expect(selected(page)).to_have_text(str(number))
    assert await selected(page).bounding_box() == place
    await arrive(page, "Enter", f"Episode {number}")
    await reload(page)
    await arrive(page, "p", f"Episode {number + 1}")
    await page.locator(".bar nav").get_by_text("Episodes").click()
    await expect(selected(page)).to_have_text(str(number + 1))
    await expect(selected(page)).to_be_in_viewport()
    await expect(page.locator(".count")).to_have_text("100 of 200 episodes")


async def test_a_group_is_found_as_it_was_left(page, show):
    batch = many_episodes(8)
    for episode in batch.episodes:
        episode.main.messages[-1] = {"role": "assistant", "content": "a line\n" * 1000}
    await show(batch, "group=0")
    await page.locator(".message .more").first.click()
    # So far down is only in what was unfolded.
    await page.locator(".scroll").evaluate(
        "(pane) => new Promise((done) => { pane.scrollTo(400, 9000); pane.onscroll = done; }).then(() => {})"
    )
    link = page.get_by_role("link", name="Episode 5")
    for go_back in (lambda: press(page, "Escape"), page.go_back):
        place = await link.bounding_box()
        await page.mouse.click(place["x"] + 5, place["y"] + 5)
        await expect(page.locator("h1")).to_have_text("Episode 5")
        await go_back()
        await expect(page.locator("h1")).to_have_text("Group 0")
        scrolled = await page.locator(".scroll").evaluate("pane => [pane.scrollLeft, pane.scrollTop]")
        assert scrolled == [400, 9000]


async def test_escape_clears_the_filter_and_keeps_the_line(page, show):
    await show(crowd(), "filter=status=failed")
    for keys in (["Escape"], ["/", *"stop=max_turns", "Escape"]):
        await press(page, *keys)
        await expect(page.get_by_label("Filter")).to_have_value("")
        await expect(page.locator(".count")).to_have_text("16 episodes")
        await expect(selected(page)).to_have_text("4")
    await arrive(page, "Enter", "Episode 4")


async def test_enter_opens_the_line_after_any_button(page, show):
    await show(crowd())
    for name, keys, episode in [("^reward", [], 3), ("failed", [], 4), ("Theme", ["j"], 4)]:
        await page.get_by_role("button", name=re.compile(name)).click()
        await press(page, *keys)
        await arrive(page, "Enter", f"Episode {episode}")
        await press(page, "Escape")
