import re

import pytest
from playwright.async_api import expect

from client_sdk import Batch
from tests.full.viewer.browsers import column, follow, listed, press
from tests.full.viewer.story import ANSWER, TASKS
from tests.viewer.batches import many_episodes


async def test_the_list_gives_each_episodes_figures(page, show, story):
    await show(story)
    rows = story.episodes[0].trajectories
    tokens = sum(len(row.prompt_ids) + len(row.response_ids) for row in rows)
    trained = sum(sum(row.response_mask) for row in rows)
    cells = await page.locator("a.tr").first.get_by_role("cell").all_text_contents()
    assert cells[:10] == ["0", "0", "ok", "1.000", "+0.500", "1.000", "7", "2", str(tokens), str(trained)]
    assert cells[11:] == [TASKS[0], ANSWER]
    await expect(page.locator("a.tr").nth(10)).to_contain_text("The sandbox did not start.")


async def test_sorting_keeps_the_unscored_last(page, show, story):
    await show(story)
    heading = page.get_by_role("button", name=re.compile("^reward"))
    await heading.click()
    await listed(page, 0, 4, 5, 6, 7, 11, 2, 9, 3, 1, 8, 10)
    await heading.click()
    await listed(page, 1, 8, 3, 9, 2, 0, 4, 5, 6, 7, 11, 10)


async def test_filters(page, show, story):
    await show(story)
    for query, episodes in {
        "reward<0.5": [1, 3, 8],
        "reward=none": [10],
        "status!=ok": [10],
        "turns>=7 sample=0": [0, 2],
        "tokens<200 advantage<0 metrics/acc=0": [1, 3, 8],
        'REPRODUCE "tests pass"': [8, 9],
        story.episodes[5].session_id: [5],
    }.items():
        await page.get_by_label("Filter").fill(query)
        await listed(page, *episodes)
    for query, problem in {
        "rewad>0": 'No field "rewad"',
        "turns>x": "takes a number",
        "(": "Nothing",
    }.items():
        await page.get_by_label("Filter").fill(query)
        await expect(page.locator(".empty")).to_contain_text(problem)


async def test_the_histogram_and_the_statuses_filter(page, show, story):
    await show(story)
    bars = page.locator(".bars button")
    assert [await bar.get_attribute("title") for bar in await bars.all()] == [
        *("0.000: 2 episodes", "0.250: 1 episode", "0.500: 1 episode", "0.750: 1 episode"),
        "1.000: 6 episodes",
    ]
    low, _, high = [await label.bounding_box() for label in await page.locator(".histogram .axis > *").all()]
    assert low["y"] == high["y"] and high["x"] > (await bars.nth(3).bounding_box())["x"]
    await page.get_by_role("button", name="failed").click()
    await listed(page, 10)
    await page.get_by_role("button", name="failed").click()
    await bars.first.click()
    await listed(page, 1, 8)


async def test_the_keyboard_walks_a_filtered_list_and_comes_back(page, show, story):
    await show(story, "sort=-episode")
    await press(page, "/", *"reward<0.5", "Enter", "j", "Enter")
    await expect(page.locator("h1")).to_have_text("Episode 3")
    await press(page, "n")
    await expect(page.locator("h1")).to_have_text("Episode 1")
    await press(page, "Escape")
    await expect(column(page, 1).and_(page.locator("[aria-current=true] > *"))).to_have_text("1")
    await page.reload()
    await listed(page, 8, 3, 1)


async def test_a_group_is_side_by_side_and_best_first(page, show, story):
    await show(story)
    await press(page, "g")
    chips = page.locator("a.tr").last.locator(".chip")
    await expect(chips).to_have_text(["1.000+0.500", "0.5000.000", "0.000-0.500", "failed"])
    await press(page, "End", "Enter")
    await expect(page.locator(".column a")).to_have_text([f"Episode {n}" for n in (11, 9, 8, 10)])
    await expect(page.locator(".column").first).to_contain_text(ANSWER)
    await expect(page.get_by_text(TASKS[2])).to_have_count(1)
    assert len({(await box.bounding_box())["y"] for box in await page.locator(".column").all()}) == 1
    await follow(page, "group=1")
    await expect(page.locator(".note")).to_contain_text("All rewards are equal")


@pytest.mark.parametrize("rewards", [[], [None], [0.5, 0.5], [-1e308, 1e-9, 1e308]])
async def test_any_rewards_can_be_shown(page, show, rewards):
    batch = many_episodes(len(rewards))
    for episode, reward in zip(batch.episodes, rewards, strict=True):
        episode.reward_score = reward
    await show(batch)
    await listed(page, *range(len(rewards)))
    await expect(page.locator(".bars button")).to_have_count(len(set(rewards) - {None}))
    await expect(page.locator("main")).not_to_contain_text("NaN")


async def test_a_wrong_link_says_so(page, show, story):
    await show(Batch(story.episodes[:2], story.vocabulary), "episode=2")
    await expect(page.get_by_role("alert")).to_have_text("This batch has no episode 2.")
    await follow(page, "group=-1")
    await expect(page.get_by_role("alert")).to_have_text("This batch has no group -1.")


async def test_a_file_that_was_cut_short_says_so(page, show, story, tmp_path):
    await show(story)
    (tmp_path / "page.html").write_bytes((tmp_path / "page.html").read_bytes()[:-100])
    await page.reload()
    await expect(page.get_by_role("alert")).to_contain_text("cut short")
