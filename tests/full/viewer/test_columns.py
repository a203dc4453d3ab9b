import pytest
from playwright.async_api import expect

from tests.full.viewer.browsers import column, follow, listed
from tests.viewer.batches import many_episodes
from tests.viewer.crowd import crowd

GAINED = {"stop", "agents", "main_guessed", "incidents", "attempts"}
SPILLS = """() => [...document.querySelectorAll("html, .table, .virtual, .toolbar, .overview")]
    .filter((element) => element.scrollWidth > element.clientWidth).map((element) => element.className)"""
CUT = """() => [...document.querySelectorAll("a.tr .td:is(.number, :has(.badge)), .chip, .tag.earned")]
    .filter((element) => element.scrollWidth > element.clientWidth).map((element) => element.textContent)"""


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


@pytest.mark.parametrize("width", [1360, 900, 420])
async def test_no_number_or_status_is_cut(page, show, width):
    batch = many_episodes(16)
    for episode, reward in zip(batch.episodes, [102.75, -999999.5, -1.25e-4, 1e300] * 4, strict=True):
        episode.reward_score = episode.advantage = episode.main.turns[1].reward = reward
        episode.reward_metrics, episode.metadata = {"len": reward}, {"lr": (0.1 + 0.2) * 1e-9}
        episode.seconds, episode.main.agent = 123456.7, "a-rather-long-agent-name/solver-v2"
    batch.episodes[1].status = "timeout"
    for episode in batch.episodes[3::4]:
        episode.reward_score = 1507.5
    await page.set_viewport_size({"width": width, "height": 800})
    for fragment in ("", "sort=metadata/lr", "list=groups", "episode=1"):
        await show(batch, fragment)
        await expect(page.locator("a.tr, .tag.earned").first).to_be_visible()
        assert await page.evaluate(CUT) == []
        assert await page.evaluate(SPILLS) == []


async def test_a_metric_or_a_key_is_not_headed_as_another_column(page, show):
    batch = many_episodes(2)
    batch.episodes[0].reward_metrics, batch.episodes[0].metadata = {"reward": 5, "acc": 1}, {"turns": 9}
    await show(batch, "sort=metadata/turns")
    await expect(page.locator(".head button", has_text="reward")).to_have_text(["reward", "metrics/reward"])
    await expect(page.locator(".head button", has_text="turns")).to_have_text(["turns", "metadata/turns"])
    await expect(page.locator(".head button", has_text="acc")).to_have_text("acc")


async def test_the_outcome_of_a_last_tool_call_is_the_call(page, show):
    batch = many_episodes(2)
    calls = [{"id": "c", "function": {"name": "bash", "arguments": '{"cmd": "ls"}'}}]
    for episode, content in zip(batch.episodes, [None, "Look."], strict=True):
        episode.main.messages[-1] = {"role": "assistant", "content": content, "tool_calls": calls}
    await show(batch)
    outcomes = ['bash {"cmd": "ls"}', 'Look. bash {"cmd": "ls"}']
    await expect(page.locator("a.tr > :last-child")).to_have_text(outcomes)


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
