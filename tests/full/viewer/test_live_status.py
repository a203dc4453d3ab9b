"""The page says what is true of a live session now, and what became of a gateway that does not answer."""

import re

import pytest
from playwright.async_api import expect

from tests.full.viewer.browsers import column, follow, press
from tests.full.viewer.front import front_of, talk, tick
from tools.support.gateway import user

HI = [user("Hi")]
SET_HIDDEN = """(value) => {
  Object.defineProperty(document, "hidden", { value, configurable: true });
  document.dispatchEvent(new Event("visibilitychange"));
}"""


@pytest.fixture
async def gateway(start_gateway):
    async with start_gateway("smollm2") as gateway:
        yield gateway


@pytest.fixture
async def front(page, gateway, session):
    await talk(session, HI, "Hello")
    async with front_of(page, gateway) as front:
        yield front


async def open_session(front, session):
    await front.visit(f"session={session.session_id}")
    await expect(front.page.locator(".cursor")).to_have_text("Hello")


async def expect_status(page, status, news=""):
    await expect(page.locator(".overview .badge")).to_have_text(status)
    await expect(page.locator(".overview")).to_contain_text(news)


@pytest.mark.parametrize(("route", "status"), [("finalize", "finalized"), ("abort", "aborted")])
async def test_the_badge_follows_a_session_to_its_end(page, front, gateway, session, route, status):
    await open_session(front, session)
    await expect_status(page, "active")
    await gateway.request("POST", f"{session.path}/{route}")
    await tick(page)
    await expect_status(page, status, f"Now {status}")
    await open_session(front, session)
    await gateway.request("DELETE", session.path)
    await tick(page)
    await expect_status(page, "gone", "deleted or expired")
    await press(page, "r")
    await expect(page.get_by_role("alert")).to_contain_text("No such session")
    await expect(page.locator(".cursor")).to_have_text("Hello")


async def test_incidents_come_and_go(page, front, gateway, session):
    await open_session(front, session)
    gateway.say("Lost.", broken="no_logprobs")
    assert (await session.ask([user("More")])).status == 502
    await tick(page)
    await expect(page.locator(".overview")).to_contain_text(re.compile("incidents.*engine"))
    await talk(session, [user("More")], "Two")
    await tick(page)
    await expect_status(page, "active", "1 new turn")
    await expect(page.locator(".overview")).not_to_contain_text("incidents")
    front.paths.clear()
    await talk(session, [user("Again")], "Three")
    await tick(page)
    await expect_status(page, "active", "2 new turns")
    assert front.paths == [session.path]


async def test_the_status_is_unknown_while_the_gateway_is_away(page, front, gateway, session):
    await open_session(front, session)
    front.serve()
    await tick(page)
    await expect_status(page, "unknown", "status 502. The session was active at")
    front.serve(gateway)
    await tick(page)
    await expect_status(page, "active")
    await expect(page.locator(".overview")).not_to_contain_text("502")
    poll = front.hold(session.path)
    await tick(page)
    await poll.reached.wait()
    await tick(page, 10)
    await expect_status(page, "unknown", "nothing came for 10 seconds")
    await tick(page)
    await expect_status(page, "active")


async def test_a_hidden_tab_catches_up_when_shown(page, front, session):
    await open_session(front, session)
    await page.evaluate(SET_HIDDEN, True)
    await session.finalize()
    poll = front.hold(session.path)
    await page.evaluate(SET_HIDDEN, False)
    await expect_status(page, "checking")
    poll.let_go()
    await expect_status(page, "finalized")


async def test_a_new_key_is_asked_for_and_the_place_kept(page, start_gateway, redis_url):
    async with (
        start_gateway("smollm2", redis=redis_url) as first,
        start_gateway("smollm2", redis=redis_url, admin_key="new-key") as second,
        front_of(page, first) as front,
    ):
        session = await first.session()
        await talk(session, HI, "Hello there")
        await open_session(front, session)
        await press(page, "/", *"there")
        await page.locator("h1").click()
        front.serve(second)
        await tick(page)
        await expect_status(page, "unknown", "another key")
        await press(page, "r")
        await page.get_by_label("Admin key").fill("new-key")
        unlocking = front.hold(session.path)
        await press(page, "Enter")
        await unlocking.reached.wait()
        await tick(page, 10)
        await expect(page.get_by_role("alert")).to_contain_text("does not answer")
        await tick(page)
        await expect_status(page, "active")
        await expect(page.locator(".cursor")).to_contain_text("there")
        await expect(page.locator(".finder input")).to_have_value("there")


@pytest.mark.parametrize(("begun", "message"), [(False, "does not answer"), (True, "broke off")])
async def test_silence_on_any_request_is_reported_and_outlived(page, front, session, begun, message):
    for pattern in ("/sessions$", f"{session.path}$", "/rows$", "/vocabulary"):
        hold = front.hold(pattern, parts=2, begun=begun)
        is_list = pattern == "/sessions$"
        await front.visit("" if is_list else f"session={session.session_id}")
        await hold.reached.wait()
        if begun:
            await page.evaluate("(pattern) => answerBegins(pattern)", pattern)
        await tick(page, 10)
        await expect(page.get_by_role("alert")).to_contain_text(f"{message}: nothing came for 10 seconds")
        await tick(page)
        await expect(page.locator("a.tr" if is_list else ".cursor")).to_have_count(1)


async def test_a_slow_answer_that_keeps_coming_is_not_cut(page, front, session):
    rows = front.hold("/rows$", parts=4)
    await front.visit(f"session={session.session_id}")
    await rows.reached.wait()
    for _ in range(4):
        await tick(page, 8, once_due_in=10)
        rows.let_go()
    await expect(page.locator(".cursor")).to_have_text("Hello")
    assert front.paths.count(f"{session.path}/rows") == 1


async def test_a_list_that_cannot_be_refreshed_stays_with_its_time(page, front, gateway):
    await front.visit()
    as_of = await page.locator(".figure", has_text="listed at").text_content()
    await gateway.session()
    listing = front.hold("/sessions$")
    await press(page, "r")
    await expect(page.locator(".notice")).to_contain_text("Waiting")
    await listing.reached.wait()
    await page.wait_for_timeout(1000)
    await tick(page, 10)
    await expect(page.get_by_role("alert")).to_contain_text("does not answer")
    await expect(column(page, 1)).to_have_count(1)
    await expect(page.locator(".overview")).to_contain_text(as_of)
    await tick(page)
    await expect(column(page, 1)).to_have_count(2)
    await expect(page.locator(".overview")).not_to_contain_text(as_of)
    await expect(page.get_by_role("alert")).to_have_count(0)


async def test_a_load_can_be_left_and_its_late_answer_replaces_nothing(page, front, session):
    await front.visit()
    await expect(column(page, 1)).to_have_count(1)
    rows = front.hold("/rows$")
    await press(page, "Enter")
    await rows.reached.wait()
    await press(page, "Escape")
    await expect(column(page, 1)).to_have_count(1)
    await rows.ended.wait()

    await follow(page, f"session={session.session_id}")
    await expect(page.locator(".node")).to_have_count(1)
    older = front.hold("/rows$")
    await press(page, "r")
    await older.reached.wait()
    await talk(session, [user("More")], "Two")
    await press(page, "r")
    await expect(page.locator(".node")).to_have_count(2)
    older.let_go()
    await older.ended.wait()
    await tick(page)
    await expect(page.locator(".node")).to_have_count(2)
