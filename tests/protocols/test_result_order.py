"""Results that come back in another order than their calls."""

import re

import pytest

from tests.protocols.clients import Chat, call_text, every_client
from tools.support.gateway import assistant, trained_ids, user

TWO_CALLS = call_text("read", path="a") + "\n" + call_text("read", path="b")
WITH_IDS = """
{%- for m in messages %}<|im_start|>{{ m.role }} {{ m.tool_call_id }}
{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{{ call.id }}
{%- endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant {{ "" }}
{% endif %}"""


def shown(gateway):
    return "".join(re.findall(r"Text (\w)", gateway.decode(gateway.engine.log[-1].prompt)))


def written(call_ids, result_ids):
    """A history of the agent's own. Its results are numbered as sent, and `-` is a user's message."""
    calls = [{"id": call_id, "function": {"name": "read", "arguments": "{}"}} for call_id in call_ids]
    results = [
        user(f"Text {n}") | ({} if call_id == "-" else {"role": "tool", "tool_call_id": call_id})
        for n, call_id in enumerate(result_ids)
    ]
    return [user("Read."), assistant("") | {"tool_calls": calls}, *results]


@every_client
async def test_the_model_sees_the_order_of_its_calls_and_the_row_goes_on(gateway, session, client):
    agent = client(session, tools=True).tell("Read both.")
    sampled = gateway.say(TWO_CALLS) + gateway.say("Read.") + gateway.say("Bye.")
    agent.answer((await agent.ask()).call_ids[::-1], ["Text b", "Text a"])
    await agent.ask()
    await agent.tell("Thanks.").ask()
    assert shown(gateway) == "ab"
    [row] = await session.rows()
    assert trained_ids(row) == sampled
    assert [turn.notes for turn in row.turns] == [(), ("results_reordered",), ()]


async def test_the_order_is_the_sampled_one_also_where_the_echo_has_another(gateway, session):
    agent = Chat(session, tools=True).tell("Read both.")
    gateway.say(TWO_CALLS), gateway.say("Read.")
    call_ids = (await agent.ask()).call_ids
    agent.history[-1]["tool_calls"].reverse()
    agent.answer(call_ids[::-1], ["Text b", "Text a"])
    await agent.ask()
    assert (shown(gateway), len(await session.rows())) == ("ab", 1)


@pytest.mark.parametrize(
    ("calls", "results", "order"),
    [
        ("abc", "abc", "012"),
        ("abc", "cab", "120"),
        ("abc", "ca", "10"),
        ("ab", "b", "0"),
        ("ab", "b-a", "210"),
        ("ab", "xb", "01"),
        ("ab", "bx", "10"),
        ("ab", "xba", "210"),
        ("ab", "xy", "01"),
        ("ab", "aab", "021"),
        ("aab", "baa", "120"),
        (["", ""], ["", ""], "01"),
    ],
)
async def test_a_history_that_is_rendered_afresh(gateway, session, calls, results, order):
    gateway.say("Read.")
    await session.chat(written(calls, results), tools=[Chat.tool])
    [row] = await session.rows()
    assert shown(gateway) == order
    assert ("results_reordered" in row.turns[0].notes) == (list(order) != sorted(order))


async def test_ids_count_only_within_their_reply(gateway, session):
    gateway.say("Read.")
    await session.chat(written("ab", "ba") + written("ba", "ba"), tools=[Chat.tool])
    assert shown(gateway) == "1001"


async def test_results_that_become_user_text_are_ordered_too(start_gateway):
    async with start_gateway("smollm2") as gateway:
        gateway.say("Read.")
        await (await gateway.session()).chat(written("ab", "ba"), tools=[Chat.tool])
        assert shown(gateway) == "10"


async def test_a_template_that_shows_ids_is_left_alone(start_gateway, tmp_path):
    (template := tmp_path / "ids.jinja").write_text(WITH_IDS)
    async with start_gateway("smollm2", chat_template=template) as gateway:
        gateway.say("Read.")
        session = await gateway.session()
        await session.chat(written("ab", "ba"))
        [row] = await session.rows()
        assert (shown(gateway), row.turns[0].notes) == ("01", ())
