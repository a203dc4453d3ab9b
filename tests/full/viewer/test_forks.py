from playwright.async_api import expect

from client_sdk import Batch
from tests.full.viewer.chromium import press, visit
from tests.full.viewer.story import TOOLS
from tests.viewer.batches import episode
from tools.support.gateway import assistant, user


async def fork_of(page, session, *requests):
    """Each request is `(reply, messages, parameters)`."""
    for reply, messages, parameters in requests:
        session.gateway.say(reply)
        await session.chat(messages, **parameters)
    await visit(page, f"{session.gateway.url}/ui#session={session.session_id}")
    return page.locator(".fork-card")


async def test_each_fork_says_why_and_leads_to_the_first_token_that_differs(page, show, story):
    await show(story, "episode=0")
    await expect(page.locator(".fork-card h3")).to_have_text(["A message changed", "Another system prompt"])
    await press(page, "f", "f")
    card = page.locator(".fork-card").first
    await expect(card.locator("del")).to_have_text("are a coding agent")
    await expect(card.locator("ins")).to_have_text("write commit titles")
    await card.get_by_role("button", name="token").click()
    await expect(page.locator(".cursor")).to_have_text("write")


async def test_an_edited_reply(page, session):
    first = ("It is 4 or so.", [user("2+2?")], {})
    second = ("Yes.", [user("2+2?"), assistant("It is 5 or so."), user("Sure?")], {})
    card = await fork_of(page, session, first, second)
    await expect(card.locator("h3")).to_have_text("The agent edited a reply")
    await expect(card.locator("del, ins")).to_have_text(["4", "5"])
    await press(page, "m")
    await expect(page.locator(".message:has(.tag) .prose")).to_have_text("Yes.")


async def test_a_change_of_whitespace_alone_is_visible(page, session):
    card = await fork_of(page, session, ("A", [user("a b")], {}), ("B", [user("a\tb")], {}))
    await expect(card.locator("del .space")).to_be_visible()
    await expect(card.locator("ins .tab")).to_be_visible()


async def test_other_tools(page, session):
    renamed = [{"type": "function", "function": TOOLS[0]["function"] | {"name": "shell"}}]
    requests = [("A", [user("Hi")], {"tools": tools}) for tools in (TOOLS, renamed)]
    card = await fork_of(page, session, *requests)
    await expect(card.locator("h3")).to_have_text("The tools changed")
    await expect(card.locator("del, ins")).to_have_text(["bash", "shell"])


async def test_a_repeat_has_no_diff(page, session):
    card = await fork_of(page, session, ("A", [user("Hi")], {}), ("B", [user("Hi")], {}))
    await expect(card.locator("h3")).to_have_text("The same request came again")
    await expect(card.locator(".diff")).to_have_count(0)


async def test_a_template_that_drops_reasoning_is_shown_by_its_tokens(page, gateway):
    first = ("<think>\nPondering.\n</think>\n\nHello", [user("Hi")], {})
    second = ("Bye", [user("Hi"), assistant("Hello"), user("More")], {})
    card = await fork_of(page, await gateway.session(history="template"), first, second)
    await expect(card.locator("h3")).to_have_text("The template rewrote the history")
    await expect(card.locator("del").filter(has_text="Pondering")).to_be_visible()


async def test_a_fork_from_a_row_that_was_not_kept(page, show, story):
    await show(Batch([episode(story.episodes[0].main)], story.vocabulary), "episode=0")
    await expect(page.locator(".fork-card")).to_contain_text("a row that was not kept")
    await expect(page.locator(".fork-card .after")).to_contain_text("[2 lines omitted]")
