import pytest
from playwright.async_api import expect

from tests.full.viewer.browsers import column, follow, listed
from tests.viewer.batches import many_episodes
from tests.viewer.crowd import crowd

GAINED = {"stop", "agents", "main_guessed", "incidents", "attempts"}
SPILLS = """() => [...document.querySelectorAll("html, .table, .virtual, .toolbar, .overview")]
    .filter((element) => element.scrollWidth > element.clientWidth).map((element) => element.className)"""


async def headings(page):
    await expect(page.locator("a.tr").first).to_be_visible()
    return set(await page.locator(".head button").evaluate_all("all => all.map((button) => button.title)"))


async def test_a_field_has_a_column_only_where_it_tells_something(page, show):
    await page.set_viewport_size({"width": 1900, "height": 800})
    await show(many_episodes(2))
    assert not GAINED & await headings(page)
    await show(crowd())
    assert await headings(page) >= GAINED
    for query, episode in {
        "agents=critic": 9,
        "main_guessed=1": 5,
        "incidents=3 incidents/engine=2": 6,
        "attempts>1": 7,
        "model_seconds>7": 15,
        "other_seconds=10.0": 0,
    }.items():
        await page.get_by_label("Filter").fill(query)
        await listed(page, episode)
    await follow(page, "sort=-model_seconds")
    await expect(page.locator("[aria-sort]")).to_have_text("model s")
    await expect(column(page, 1).first).to_have_text("15")
    await follow(page, "list=groups&filter=stop=max_turns incidents>0 agents!=critic")
    await listed(page, 0)
    await follow(page, "group=0")
    for episode, remark in {
        4: "stop: max_turns",
        5: "main row guessed",
        6: "incidents: engine 2, bad_request 1",
        7: "attempt 2",
        3: "model 1.5 s · other 8.5 sagents: solver",
    }.items():
        await expect(page.locator(".column > header", has_text=f"Episode {episode}")).to_contain_text(remark)


@pytest.mark.parametrize("width", [900, 420])
async def test_the_lists_and_a_group_fit_a_narrow_window(page, show, width):
    await show(crowd())
    await page.set_viewport_size({"width": width, "height": 700})
    await expect(page.locator(".head button[title=tokens]")).to_have_count(0)
    for fragment, needed in {
        "sort=episode": {"status", "reward", "prompt"},
        "list=groups": {"mean", "prompt"},
    }.items():
        await follow(page, fragment)
        await expect(page.locator(f".head button[title={min(needed)}]")).to_be_visible()
        assert await headings(page) >= needed
        assert await page.evaluate(SPILLS) == []
    await page.get_by_label("Sort by").select_option(label="incidents")
    await expect(page.locator("[aria-sort]")).to_be_in_viewport(ratio=1)
    await follow(page, "group=0&at=0")
    await expect(page.locator(".column > header").last).to_be_in_viewport(ratio=0.99)
    assert await page.evaluate(SPILLS) == []
