import re

import pytest
from playwright.async_api import expect

from client_sdk import Batch
from client_sdk.records import Fork, Vocabulary
from client_sdk.terminal import Terminal
from tests.forks.agents import REMINDER, RULES, TASK, Agent, batch_of, call
from tests.full.viewer.browsers import press, visit
from tests.full.viewer.story import ANSWER, TOOLS
from tests.viewer.batches import VOCABULARY, episode, long_row
from tools.support.gateway import assistant, system, user


async def fork_of(page, session, *requests):
    """Each request is `(reply, messages, parameters)`."""
    for reply, messages, parameters in requests:
        session.gateway.say(reply)
        await session.chat(messages, **parameters)
    await visit(page, f"{session.gateway.url}/ui#session={session.session_id}")
    return page.locator(".fork-card")


async def cards_of(page, agent):
    await visit(page, f"{agent.session.gateway.url}/ui#session={agent.session.session_id}")
    return page.locator(".fork-card")


async def expect_marks(card, deleted, inserted):
    """With their whitespace, which `to_have_text` passes over."""
    await expect(card.locator(".diff")).to_be_visible()
    assert await card.locator("del").all_text_contents() == deleted
    assert await card.locator("ins").all_text_contents() == inserted


async def test_each_fork_says_why_and_leads_to_the_first_token_that_differs(page, show, story):
    await show(story, "episode=0")
    await expect(page.locator(".fork-card h3")).to_have_text(["A message changed", "A new conversation"])
    edit, title = page.locator(".fork-card").first, page.locator(".fork-card").last
    await expect(title.locator(".diff")).to_have_text(f"user: {ANSWER}")
    await expect(title.locator("dt")).to_have_text(["begins"])
    await edit.get_by_role("button", name="token").click()
    await expect(page.locator(".cursor")).to_have_text("[")


async def test_the_page_and_the_terminal_name_what_the_agent_did(page, session, show, capsys):
    agent = Agent(session)
    await agent.ask([system("You write titles."), TASK])
    messages = await agent.talk([RULES, TASK], 4)
    for _ in range(2):
        messages = [RULES, *messages[3:]]
        messages += [await agent.ask(messages), user("Continue.")]
    messages.insert(2, REMINDER)
    messages += [await agent.ask(messages), user("And now?")]
    messages.insert(4, messages.pop(2))
    await agent.ask(messages)
    messages = [RULES, user("In short: it fails."), *messages[-3:]]
    messages += [await agent.ask(messages), user("Why?")]
    await agent.ask([*messages[:-1], user("Name this chat.")])
    await agent.ask(messages)
    await agent.ask(messages)
    batch = await batch_of(session)
    await show(batch, "episode=0")
    titles = [
        "A new conversation",
        *["The agent dropped 2 messages"] * 2,
        "The agent inserted 1 message",
        "The agent moved 1 message",
        "The agent replaced 9 messages with 1",
        "Another request from the same point",
        "The same request came again",
    ]
    cards = page.locator(".fork-card")
    await expect(cards).to_have_count(len(titles))
    assert sorted(await cards.locator("h3").all_text_contents()) == sorted(titles)
    dropped = cards.filter(has_text="dropped").filter(has_text=TASK["content"])
    await expect(dropped.locator("pre")).to_have_text([f"user: {TASK['content']} assistant: Answer 1."])
    await expect(cards.filter(has_text="inserted").locator("pre")).to_have_class(["after"])
    await expect(cards.locator("del, ins")).to_have_count(0)
    capsys.readouterr()
    Terminal(full=True).episode(batch, 0)
    assert sorted(re.findall(r"(?m)^fork +│ Turn \d+: (.+?)(?: \(|\.)", capsys.readouterr().out)) == sorted(
        titles
    )


LONG_LINE = " ".join(f"w{number}" for number in range(600))


@pytest.mark.parametrize(
    ("old", "new", "deleted", "inserted"),
    [
        (f"{LONG_LINE} a {LONG_LINE}", f"{LONG_LINE} a new clause {LONG_LINE}", [], ["new clause "]),
        (
            f"{LONG_LINE} Monday {LONG_LINE} 1",
            f"{LONG_LINE} Wednesday {LONG_LINE} 2",
            ["Monday"],
            ["Wednesday"],
        ),
        ("请用中文回答今天的问题", "请用英文回答今天的两个问题", ["中"], ["英", "两个"]),
    ],
    ids=["insertion", "two edits", "Chinese"],
)
async def test_only_the_words_that_differ_are_marked(page, session, old, new, deleted, inserted):
    agent = Agent(session)
    messages = await agent.talk([system(old), TASK], 1)
    await agent.ask([system(new), *messages[1:]])
    await expect_marks(await cards_of(page, agent), deleted, inserted)


@pytest.mark.parametrize(("old", "new"), [("", "a new clause "), ("an old clause ", "")])
async def test_an_earlier_gateways_excerpts_are_not_compared_past_their_end(page, show, old, new):
    row = long_row(1, 4, 4)
    before, after = (f"…{(LONG_LINE[:200] + ' ' + words + LONG_LINE[201:])[:600]}…" for words in (old, new))
    row.turns[0].fork = Fork("reply", "gone", 0, before, after)
    await show(Batch([episode(row)], VOCABULARY), "episode=0")
    await expect(page.locator(".fork-card h3")).to_have_text("The history differs at a reply")
    await expect_marks(page.locator(".fork-card"), [old] * bool(old), [new] * bool(new))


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


@pytest.mark.parametrize(
    ("thought", "answer"),
    [("Pondering.", "Hello"), ("Say more, then say it is 4. " * 20, "it is 4"), ("想一想𠮷", "你好𠮷" * 30)],
    ids=["short", "with the answer's words", "split characters"],
)
async def test_a_template_that_drops_reasoning_has_only_that_marked(page, gateway, thought, answer):
    reasoning = f"<think>\n{thought}\n</think>\n\n"
    first = (reasoning + answer, [user("Hi")], {})
    second = ("Bye", [user("Hi"), assistant(answer), user("Say more, then say it is 4.")], {})
    card = await fork_of(page, await gateway.session(history="template"), first, second)
    await expect(card.locator("h3")).to_have_text("The template rewrote the history")
    await expect_marks(card, [reasoning], [])
    await expect(card.locator(".after")).to_contain_text(answer)


@pytest.mark.parametrize("commands", [["pytest", "edit a.py", "pytest"], ["pytest"] * 2, ["ls", "pwd"]])
async def test_a_rewrite_ends_with_its_own_reply_though_a_later_one_is_the_same(page, gateway, commands):
    agent, thought = Agent(await gateway.session(history="template")), "<think>\nRun it.\n</think>\n\n"
    await agent.think_and_work(commands, thought)
    card = await cards_of(page, agent)
    await expect_marks(card, [thought], [])
    assert (await card.locator(".after").text_content()).endswith(f"{call(commands[0])}<|im_end|>")


async def test_the_links_of_a_window_lead_to_the_row_that_holds_what_is_quoted(page, session, show):
    await Agent(session).play(["left", "left", "up", "left", "left", "up"])
    await show(await batch_of(session), "episode=0")
    cards = page.locator(".fork-card")
    await expect(cards.locator("h3")).to_have_text(["The agent dropped 2 messages"] * 3)
    for cell in range(3):
        card = cards.filter(has_text=f"You are at cell {cell}.")
        await card.get_by_role("button", name="turn").first.click()
        await expect(page.locator(".tokens")).to_contain_text(f"You are at cell {cell}.")
        await expect(page.locator(".tokens")).not_to_contain_text(f"You are at cell {cell + 2}.")
    await cards.filter(has_text="cell 1.").get_by_role("button", name="token").click()
    await expect(page.locator(".cursor")).to_have_text("up")


async def test_long_reasoning_is_abridged_and_the_answer_is_still_unmarked(page, gateway):
    first = (f"<think>\n{LONG_LINE}\n</think>\n\nHello", [user("Hi")], {})
    second = ("Bye", [user("Hi"), assistant("Hello"), user("More")], {})
    card = await fork_of(page, await gateway.session(history="template"), first, second)
    whole = f"<think>\n{LONG_LINE}\n</think>\n\n"
    await expect_marks(card, [whole[:160], whole[-160:]], [])
    await expect(card.locator(".omitted")).to_have_text(f"{len(whole) - 320:,} more characters")


async def test_other_tokens_for_the_same_text_are_said_to_be_that(page, show):
    old, new = long_row(1, 2, 2), long_row(1, 4, 1)
    old.prompt_ids, old.response_ids, new.prompt_ids, new.response_ids = [0, 0], [1, 2], [0, 0, 3, 0], [0]
    new.turns[0].id, new.turns[0].fork, old.kind = "later", Fork("template", "t0"), "branch"
    await show(Batch([episode(new, old)], Vocabulary({0: ".", 1: "He", 2: "llo", 3: "Hello"})), "episode=0")
    card = page.locator(".fork-card")
    await expect(card).to_contain_text("At token 2, the two rows have different tokens for the same text.")
    await expect(card.locator("del, ins")).to_have_count(0)


async def test_a_fork_from_a_row_that_was_not_kept(page, show, story):
    await show(Batch([episode(story.episodes[0].main)], story.vocabulary), "episode=0")
    await expect(page.locator(".fork-card")).to_contain_text("a row that was not kept")
    await expect(page.locator(".fork-card .after")).to_contain_text("[2 lines omitted]")
