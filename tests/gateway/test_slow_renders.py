"""A render that takes long holds up no other session, and ends when its agent hangs up."""

import asyncio
from threading import enumerate as threads

import pytest

from gateway_service.runtime import timeshare
from tests.engines.support import until
from tests.support.ledger import assert_exact_and_once
from tools.support.gateway import assistant, system, user

ENDLESS_ON_REQUEST = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if messages[-1].content | length == 999 %}"
    "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}"
    "{% endif %}<|im_start|>assistant\n"
)
SLOW = user("x" * 999)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    path = tmp_path_factory.mktemp("slow") / "template.jinja"
    path.write_text(ENDLESS_ON_REQUEST)
    return path


async def test_others_start_beside_endless_renders_and_after_them(start_gateway, template, monkeypatch):
    monkeypatch.setattr(timeshare, "MOST_UNDER_WAY", 4)
    long = [user("Go on."), assistant("Yes.")] * 100
    async with start_gateway("smollm2", chat_template=template) as gateway, asyncio.timeout(60):
        # The second round finds a thread only if those of the first have ended.
        for _ in range(2):
            histories = [[SLOW], [*long, SLOW], [*long, SLOW]]
            slow = [asyncio.create_task((await gateway.session()).ask(history)) for history in histories]
            for opening in [system("Rule. " * 1300)], [system("Rule. " * 10_000)], long:
                gateway.engine.log.clear()
                gateway.say("Hello.")
                session = await gateway.session()
                await session.chat([*opening, user("Hi.")])
                assert_exact_and_once(await session.rows(), gateway.engine.log)
            assert all(task.cancel() for task in slow)


async def test_a_count_of_tokens_ends_when_its_agent_hangs_up(start_gateway, template, monkeypatch):
    monkeypatch.setattr(timeshare, "MOST_UNDER_WAY", 1)
    async with start_gateway("smollm2", chat_template=template) as gateway, asyncio.timeout(10):
        session, body = await gateway.session(), {"model": "policy", "messages": [SLOW]}
        before = set(threads())
        counting = asyncio.create_task(session.post("messages/count_tokens", body))
        await until(lambda: any(thread.name.startswith("timeshare") for thread in set(threads()) - before))
        counting.cancel()
        gateway.say("Hello.")
        await session.chat([system("Rule. " * 10_000), user("Hi.")])
        assert await gateway.metric("gateway_hang_ups_total") == 1


@pytest.mark.parametrize("history", ["append", "template"])
async def test_work_that_leaves_the_event_loop_gives_the_same_turn(gateway, monkeypatch, history):
    rows = []
    for seconds in 60, -1:
        monkeypatch.setattr(timeshare, "ON_LOOP_SECONDS", seconds)
        session, messages = await gateway.session(history=history), []
        for number in range(3):
            gateway.say("Hello.")
            messages.append(user(f"Question {number}."))
            messages.append(await session.chat(messages))
        rows.append([(row.prompt_ids, row.response_ids, row.messages) for row in await session.rows()])
    assert rows[0] == rows[1]
