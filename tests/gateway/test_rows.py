"""Which row is main, and which are branches or superseded."""

import asyncio

from tests.gateway.agents import talk
from tests.support.ledger import assert_exact_and_once
from tools.support.gateway import system, trained_ids, user


async def kinds_and_texts(session):
    gateway, rows = session.gateway, await session.rows()
    assert_exact_and_once(rows, gateway.engine.log)
    return [(row.kind, gateway.decode(trained_ids(row)).replace("<|im_end|>", "")) for row in rows]


async def test_a_session_with_no_turn_has_no_row(session):
    assert await session.rows() == []


async def test_a_retry_that_is_continued_supersedes_the_first_reply(session):
    history = await talk(session, [user("Count.")], "1", "lost")
    await talk(session, history[:-1], "2", "3")
    assert await kinds_and_texts(session) == [("main", "123"), ("superseded", "lost")]


async def test_the_later_reply_to_a_last_request_is_main_though_it_is_shorter(session):
    history = await talk(session, [user("Count.")], "1", "a long reply that was lost")
    await talk(session, history[:-1], "2")
    assert await kinds_and_texts(session) == [("main", "12"), ("branch", "a long reply that was lost")]


async def test_eight_votes_at_once_are_eight_rows(gateway, session):
    for _ in range(8):
        gateway.say("Yes.")
    await asyncio.gather(*(session.chat([user("Vote.")]) for _ in range(8)))
    assert await kinds_and_texts(session) == [("main", "Yes."), *[("branch", "Yes.")] * 7]
    assert await gateway.metric('gateway_forks_total{cause="repeat"}') == 7


async def test_a_parent_stays_whole_around_its_sub_agents(session):
    parent = await talk(session, [system("Lead."), user("Plan.")], "p1")
    first = await talk(session, [system("Search."), user("Find.")], "a1")
    await talk(session, [system("Review."), user("Read.")], "b1", "b2")
    await talk(session, [*first, user("More.")], "a2")
    await talk(session, [*parent, user("They are done.")], "p2")
    assert await kinds_and_texts(session) == [("main", "p1p2"), ("branch", "b1b2"), ("branch", "a1a2")]


async def test_a_summary_is_trained_once_where_it_was_sampled(session):
    await talk(session, [user("Work.")], "step ", "the summary")
    await talk(session, [user("So far: the summary")], "go on ", "answer")
    assert await kinds_and_texts(session) == [("main", "go on answer"), ("branch", "step the summary")]


async def test_a_late_and_long_title_is_not_main(session):
    await talk(session, [user("Task.")], "1", "2", "3")
    await talk(session, [user("Give this a title.")], "A very long title for so small a task")
    assert [kind for kind, text in await kinds_and_texts(session) if text == "123"] == ["main"]


async def test_a_stop_token_that_opens_the_wrong_role_is_dropped_and_counted(start_gateway):
    async with start_gateway("glm4moe") as gateway:
        session = await gateway.session()
        first = gateway.say("One.", end="<|observation|>")
        history = [user("Hi."), await session.chat([user("Hi.")]), user("More.")]
        second = gateway.say("Two.", end="<|user|>")
        history += [await session.chat(history), user("Again.")]
        # The second time, the prompt is put together from the stored turns and not from the last one's.
        again = [gateway.say("Three.", end="<|user|>") for _ in range(2)]
        for _ in again:
            await session.chat(history)

        rows = await session.rows()
        assert trained_ids(rows[0]) == first[:-1] + second + again[1]
        assert_exact_and_once(rows, gateway.engine.log, dropped=1)
        assert (await session.finalize())["dropped"] == {"wrong_stop_token": 1}
        assert await gateway.metric('gateway_dropped_tokens_total{reason="wrong_stop_token"}') == 1
