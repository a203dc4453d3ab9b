"""A refresh, a reload and a shared link all keep the reader's place, though rows are renumbered."""

import re
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.async_api import expect

from tests.full.viewer.browsers import follow, press
from tests.full.viewer.front import front_of, talk, tick
from tools.support.gateway import system, user

TOKENS, TREE, MESSAGES, ASIDE = ".tokens .virtual", "[role=tree]", ".messages", ".explorer aside"
SCROLL = """(pane, top) => new Promise((done) => {
  pane.addEventListener("scroll", () => requestAnimationFrame(done), { once: true });
  pane.scrollTop = top;
})"""
# The first part in sight, and how far it is from the pane's top.
TOP = """(pane, parts) => {
  const offset = (part) => Math.round(part.getBoundingClientRect().top - pane.getBoundingClientRect().top);
  const first = [...pane.querySelectorAll(parts)].find((part) => offset(part) >= 0);
  return [first.textContent, offset(first)];
}"""
PARTS = {TOKENS: ".line:not(.heading)", TREE: ".preview", MESSAGES: ".prose", ASIDE: "dt"}


@pytest.fixture
async def gateway(start_gateway):
    async with start_gateway("smollm2") as gateway:
        yield gateway


@pytest.fixture
async def front(page, gateway):
    async with front_of(page, gateway) as front:
        yield front


def replies(name, count):
    return [f"{name} {number}\nsecond line of {name} {number}" for number in range(count)]


async def tops(page, *panes):
    return [await page.locator(pane).evaluate(TOP, PARTS[pane]) for pane in panes]


async def refresh(page, turns):
    await press(page, "r")
    await expect(page.locator(".turns h2")).to_contain_text(f"{turns} turns")
    await page.evaluate(
        "() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
    )


async def address(page):
    await page.locator("h1").click()
    return {
        name: value
        for name, [value] in parse_qs(urlsplit(await page.evaluate("location.href")).fragment).items()
    }


@pytest.mark.parametrize(("mode", "pane"), [("tokens", TOKENS), ("messages", MESSAGES)])
async def test_new_turns_move_nothing(page, front, gateway, mode, pane):
    session = await gateway.session(metadata={f"key {number}": "long " * 80 for number in range(20)})
    rival = await talk(session, [system("Rival"), user("Hi")], "rival")
    mine = await talk(session, [user("Start " + "word " * 500 + "end")], *replies("mine", 24))
    await front.visit(f"session={session.session_id}&as={mode}")
    await expect(page.locator(".turns h2")).to_contain_text("25 turns")
    await press(page, "/", *"mine 2", "Enter")
    await page.locator(f"{ASIDE} .more").first.click()
    if mode == "messages":
        await page.get_by_role("button", name="messages").click()
        await page.locator(f"{MESSAGES} .more").click()
    folded = await page.locator(".more").count()
    panes = (pane, TREE, ASIDE)
    for one, top in zip(panes, (1403, 211, 707), strict=True):
        await page.locator(one).evaluate(SCROLL, top)
    before, place = await tops(page, *panes), await address(page)

    await talk(session, mine, "mine goes on")
    await talk(session, mine[:3], "a fork of mine")
    await talk(session, rival, *replies("rival", 30))
    await tick(page)
    await expect(page.locator(".overview")).to_contain_text("32 new turns")
    assert await tops(page, *panes) == before
    await refresh(page, 57)
    assert await tops(page, *panes) == before
    assert await address(page) | {"until": ""} == place | {"until": ""}
    await expect(page.locator(".finder input")).to_have_value("mine 2")
    await expect(page.locator(".finder")).to_contain_text("2 of ")
    await expect(page.locator(".more")).to_have_count(folded)


async def test_a_find_and_a_walk_through_unlikely_tokens_go_on(page, front, session):
    history = await talk(session, [user("Hi")], "one two three four")
    await front.visit(f"session={session.session_id}")
    await page.locator(".finder input").fill("two three")
    await page.locator("h1").click()
    await press(page, "s", "s", "s")
    await talk(session, history, "five")
    await refresh(page, 2)
    await expect(page.locator(".found")).to_have_count(2)
    await press(page, "s")
    await expect(page.locator(".remark")).to_contain_text(re.compile("least likely [4-6] of"))


async def test_an_address_names_the_turn_and_its_conversation(page, front, session):
    shared = await talk(session, [user("Hi")], "Some words")
    first = await talk(session, [*shared, user("Left")], "Apple")
    await talk(session, [*shared, user("Right")], "Banana")
    rows = (await session.gateway.request("GET", f"{session.path}/rows")).json["trajectories"]
    [(number, row)] = [(at, row) for at, row in enumerate(rows) if "Banana" in str(row["messages"])]
    await front.visit(f"session={session.session_id}&row={number}&token={len(row['prompt_ids']) + 1}")
    await expect(page.locator(".cursor")).to_contain_text("words")
    place = await address(page)
    assert [place["turn"], place["until"]] == [turn["id"] for turn in row["turns"]] and "row" not in place

    await talk(session, first, "Apricot", "Avocado")
    await page.reload()
    await expect(page.locator(".turns h2")).to_contain_text("5 turns")
    await expect(page.locator(".cursor")).to_contain_text("words")
    await expect(page.locator(TOKENS)).to_contain_text("Right")
    await follow(page, f"session={session.session_id}&turn={place['until']}")
    await expect(page.locator(".cursor")).to_contain_text("Ban")
    await follow(page, f"session={session.session_id}&turn=absent&token=1")
    await expect(page.locator(".overview")).to_contain_text("no turn absent")


async def test_the_place_is_that_of_when_a_slow_refresh_ends(page, front, session):
    history = await talk(session, [user("Hi")], "one two three")
    await front.visit(f"session={session.session_id}")
    await expect(page.locator(".cursor")).to_have_text("one")
    await talk(session, history, "four")
    rows = front.hold("/rows$")
    await press(page, "r", "/", *"thr")
    rows.let_go()
    await expect(page.locator(".node")).to_have_count(2)
    await press(page, *"ee")
    await expect(page.locator(".finder input")).to_have_value("three")
    await expect(page.locator(".cursor")).to_contain_text("three")


async def test_a_refreshed_list_keeps_its_selection_and_scroll(page, front, gateway):
    for number in range(80):
        await gateway.session(session_id=f"old{number}")
    await front.visit()
    await expect(page.locator(".count")).to_have_text("80 sessions")
    await press(page, "PageDown", "j")
    lines, selected = page.locator(".table .virtual"), page.locator("a.tr[aria-current=true] code")
    await lines.evaluate(SCROLL, 317)
    before = await lines.evaluate(TOP, "code"), await selected.text_content()
    for number in range(7):
        await gateway.session(session_id=f"new{number}")
    await gateway.request("DELETE", "/sessions/old78")
    await press(page, "r")
    await expect(page.locator(".count")).to_have_text("86 sessions")
    assert (await lines.evaluate(TOP, "code"), await selected.text_content()) == before


async def test_a_refresh_keeps_a_filter_that_is_half_typed(page, front, gateway, session):
    await front.visit()
    await expect(page.locator(".count")).to_have_text("1 session")
    await gateway.session()
    listing = front.hold("/sessions$")
    await press(page, "r", "/", *"zz")
    listing.let_go()
    await expect(page.locator(".count")).to_contain_text("2 sessions")
    await expect(page.get_by_label("Filter")).to_have_value("zz")
