import random
import re

import pytest
from playwright.async_api import expect

from client_sdk import Batch
from client_sdk.terminal import Terminal
from tests.full.viewer.browsers import follow, press, visit
from tests.viewer.batches import VOCABULARY, episode, timed_episodes, timed_row
from tests.viewer.dialogue import AGENTS, use_a_slow_tool
from tools.support.gateway import user

UNANSWERED = "including any request that never got its reply"
CLOCKS = "The clocks that timed these turns disagree"
PLACES = """(bars) => bars.map((bar) => {
    const [own, track] = [bar, bar.parentNode].map((element) => element.getBoundingClientRect());
    return [own.left - track.left, own.width].map((pixels) => pixels / track.width);
})"""


@pytest.fixture(scope="module")
def episodes():
    return timed_episodes()


@pytest.fixture
def open_episode(show, episodes):
    return lambda name: show(Batch([episodes[name]], VOCABULARY), "episode=0")


def turn_title(page):
    return page.locator("aside h2").first


async def test_shared_and_overlapping_turns_count_once(page, open_episode):
    await open_episode("overlap")
    await expect(page.locator(".totals")).to_have_text("model 10.000 s (40%), other 15.000 s")
    await expect(page.locator(".shares > span")).to_have_text(
        [
            "10.000 s waiting for the model",
            "9.000 s after calls of bash",
            "3.000 s after calls of bash + search",
            "3.000 s before the first turn and after the last (set-up, grading)",
        ]
    )
    await expect(page.locator(".lane > small")).to_have_text(["main", "branch 1 + 1 row"])
    await expect(page.locator(".wait")).to_have_text(["bash", "bash + search"])
    places = await page.locator(".track .model").evaluate_all(PLACES)
    in_seconds = [(round(22 * start, 1), round(22 * length, 1)) for start, length in places]
    assert in_seconds == [(0, 2), (12, 1), (16, 4), (5, 1), (17, 5)]
    await expect(page.locator(".caveat")).to_have_count(0)


async def test_each_bar_leads_to_its_turn_by_mouse_and_by_key(page, open_episode):
    await open_episode("overlap")
    in_time = [
        "Turn 1 of main",
        "Turn 1 of branch 2",
        "Turn 2 of main",
        "Turn 3 of main",
        "Turn 2 of branch 1",
    ]
    for name in reversed(in_time):
        await page.locator(f".model[title^='{name}:']").click()
        await expect(turn_title(page)).to_have_text(name)
    for name in in_time[1:]:
        await press(page, ".")
        await expect(turn_title(page)).to_have_text(name)
        await expect(page.locator(".model[aria-current]")).to_have_attribute("title", re.compile(f"^{name}:"))
    await page.get_by_title("3.000 s after turn 2 of main, which called bash + search").click()
    await press(page, ",")
    await expect(turn_title(page)).to_have_text("Turn 1 of branch 2")


async def test_what_is_not_known_is_said_and_not_blamed_on_tools(page, show, episodes):
    cases = {
        "not kept": ("model 10.000 s (40%), other 15.000 s", "Not drawn: 3.000 s of model time"),
        "clock behind": ("model 3.000 s (60%), other 2.000 s", CLOCKS),
        "clock ahead": ("model 2.000 s (67%), other 1.000 s", CLOCKS),
        "half timed": ("model 2.000 s (40%), between turns 3.000 s", "Not drawn: 1 turn with no recorded"),
    }
    await show(Batch([episodes[name] for name in (*cases, "no times", "no length")], VOCABULARY))
    for index, (totals, caveat) in enumerate(cases.values()):
        await follow(page, f"episode={index}")
        await expect(page.locator(".totals")).to_have_text(totals)
        await expect(page.locator(".caveat")).to_contain_text(caveat)
        await expect(page.locator(".shares")).not_to_contain_text("after")
    await follow(page, "episode=4")
    await expect(page.locator(".timeline")).to_have_text("TimeNot drawn: 2 turns with no recorded time.")
    await follow(page, "episode=5")
    await expect(page.locator(".totals")).to_have_text("model 0.000 s, other 0.000 s")
    await expect(page.locator(".track .model").last).to_be_visible()
    await press(page, "w", "p")
    await follow(page, "episode=0")
    await expect(page.locator(".totals")).to_contain_text("10.000")
    await expect(page.locator(".lanes")).to_be_hidden()


async def test_a_request_with_no_reply_is_not_blamed_on_tools_or_grading(page, open_episode):
    for name in ("timed out", "failed", "incident"):
        await open_episode(name)
        for part in ("summary", ".hint", ".shares > :last-child"):
            await expect(page.locator(f".timeline {part}")).to_contain_text(UNANSWERED)
        await expect(page.locator(".timeline")).not_to_contain_text(re.compile("grading|own work"))


async def test_a_live_sessions_incident_is_not_blamed_on_tools(page, gateway):
    session = await gateway.session(agents=AGENTS)
    await use_a_slow_tool(session)
    assert (await session.ask([user("More?")], model="nobody")).status >= 400
    await visit(page, f"{gateway.url}/ui#session={session.session_id}")
    await expect(page.locator(".timeline summary")).to_contain_text(UNANSWERED)


async def test_times_are_given_to_the_millisecond(page, open_episode):
    await open_episode("brief")
    await expect(page.locator(".track .model").last).to_have_attribute("title", "Turn 2 of main: 0.000 s")
    await expect(page.locator("main")).not_to_contain_text(re.compile(r"\de-"))


def random_episode(draw):
    """Rows of two agents, which may overlap or go on from a turn of main."""
    rows = []
    for name in ["main", *"abcd"[: draw.randrange(5)]]:
        turns, start = [], draw.randrange(200) / 8
        for _ in range(draw.randint(4, 9)):
            turns.append(
                (start, seconds := draw.randrange(1, 16) / 8, *draw.sample("xyzw", draw.randrange(3)))
            )
            start += seconds + draw.randrange(99) / 16
        rows.append(timed_row(name, *turns, agent=draw.choice(["solver", "critic"])))
        earlier = [
            turn for turn in rows[0].turns if turn.began_at + turn.seconds <= rows[-1].turns[0].began_at
        ]
        rows[-1].turns[0].parent_id = draw.choice([None, *(turn.id for turn in earlier)])
    return episode(*rows)


async def test_the_page_and_the_terminal_divide_time_alike(page, show, capsys):
    draw = random.Random(0)
    batch = Batch([random_episode(draw) for _ in range(12)], VOCABULARY)
    await show(batch)
    for index in range(len(batch.episodes)):
        Terminal().episode(batch, index)
        totals, *lines = re.findall(r"(?m)^time    │ (.*)", capsys.readouterr().out)
        await follow(page, f"episode={index}")
        await expect(page.locator("h1")).to_have_text(f"Episode {index}")
        await expect(page.locator(".totals")).to_have_text(totals)
        shares = [line.strip() for line in lines if " s after " in line]
        await expect(page.locator(".shares > span", has_text=" s after ")).to_have_text(shares)
        await expect(page.locator(".lane")).to_have_count(sum(line.startswith("row ") for line in lines))


async def test_a_thousand_turns_keep_their_share_and_can_be_picked(page, open_episode):
    await open_episode("long")
    places = await page.locator(".track .model").evaluate_all(PLACES)
    assert len(places) == 1000
    assert sum(length for _, length in places) == pytest.approx(0.25, abs=0.03)
    await expect(page.locator(".shares > span").last).to_have_text("1332.000 s after calls of other tools")
    box = await page.locator(".track").bounding_box()
    await page.mouse.click(box["x"] + box["width"] / 2, box["y"] + 1)
    await expect(turn_title(page)).to_have_text(re.compile("Turn (499|50[012]) of main"))


async def test_rows_get_lanes_of_their_own_only_where_they_overlap(page, open_episode):
    await open_episode("in a row")
    await expect(page.locator(".lane > small")).to_have_text(["branch 1 + 299 rows"])
    await open_episode("at once")
    await expect(page.locator(".lane")).to_have_count(300)
    await page.get_by_label("Row", exact=True).select_option(index=250)
    await expect(page.locator(".model[aria-current]")).to_be_in_viewport()
    await expect(page.locator(".cursor")).to_be_in_viewport()


async def test_a_live_session_has_a_lane_for_each_agent(page, gateway):
    session = await gateway.session(agents=AGENTS)
    await use_a_slow_tool(session)
    await visit(page, f"{gateway.url}/ui#session={session.session_id}")
    await expect(page.locator(".lane > small")).to_have_text(["main (solver)", "frozen 1 (customer)"])
    await expect(page.locator(".totals")).to_contain_text("between turns")
    waited = await page.locator(".shares > span", has_text="after calls of look").locator("b").text_content()
    assert float(waited.removesuffix(" s")) >= 0.05
    await page.locator(".frozen .model").click()
    await expect(page.locator("aside")).to_contain_text("no, this agent is frozen")
