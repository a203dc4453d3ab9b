"""A row's tools, from the gateway to a saved batch, and `to_messages`."""

import json
from base64 import b64decode

import pytest
from msgspec import structs

from client_sdk import Batch, GatewayClient
from client_sdk.blobs import blob_digest
from client_sdk.export import to_messages
from tests.export.conversations import READ, ZOOM, call, calling, chatting, saying, tool
from tests.export.rich_rows import seeing, with_stray
from tests.export.support import batch_of, debate_batch, episode
from tests.protocols.clients import Chat, Messages, Responses, call_text, thinking
from tests.released.files import BATCH
from tools.support.gateway import assistant, user


def answers(records):
    return [record["messages"][-1]["content"] for record in records]


def exported(row):
    [record] = to_messages([episode(1.0, row)])
    return record


async def recorded(gateway, session):
    async with GatewayClient(gateway.url) as client:
        rows = await client.finalize(session.session_id)
    assert rows == await session.rows()
    return rows


@pytest.mark.parametrize("client", [Chat, Messages, Responses])
async def test_every_protocol_gives_one_shape(gateway, session, client):
    agent = client(session, tools=True).tell("Read it.")
    gateway.say(thinking("Hm.") + call_text("read", path="é", lines=3))
    gateway.say("Done.")
    call_ids = (await agent.ask()).call_ids
    agent.answer(call_ids, ["42"])
    await agent.ask()
    [row] = await recorded(gateway, session)
    made = call("read", {"path": "é", "lines": 3}) | {"id": call_ids[0]}
    assert exported(row) == {
        "messages": [
            user("Read it."),
            assistant("") | {"reasoning_content": "Hm.", "thinking": "Hm.", "tool_calls": [made]},
            {"role": "tool", "content": "42", "tool_call_id": call_ids[0]},
            assistant("Done."),
        ],
        "tools": [Chat.tool],
    }


async def test_each_row_has_its_own_tools_and_marks_the_replies_that_it_does_not_train(gateway, session):
    gateway.engine.script = lambda _: gateway.encode("Yes.<|im_end|>")
    start = [user("Example?"), assistant("Example."), user("Well?")]
    reply = await session.chat(start, tools=[READ])
    for question in ("A?", "B?"):
        await session.chat([*start, reply, user(question)], tools=[READ])
    await session.chat([*start, reply, user("C?")], tools=[READ, ZOOM])
    await session.chat([user("D?")])
    found = {
        record["messages"][-2]["content"]: (
            record["tools"],
            [message.get("weight", 1) for message in record["messages"][1::2]],
        )
        for record in to_messages([episode(1.0, *await recorded(gateway, session))])
    }
    assert sorted([found.pop("A?"), found.pop("B?")], key=str) == [([READ], [0, 0, 1]), ([READ], [0, 1, 1])]
    assert found == {"C?": ([READ, ZOOM], [0, 0, 1]), "D?": ([], [1])}


def test_each_saved_row_has_its_own_tools(tmp_path):
    as_true, as_one = (tool("f", x={"default": value}) for value in (True, 1))
    rows = [chatting(tools=tools) for tools in ([as_true], [], [as_one], [as_true], [as_one])]
    batch, path = batch_of(episode(1.0, *rows), episode(0.0, *rows)), tmp_path / "batch.jsonl"
    batch.save(path)
    assert Batch.load(path) == batch
    line = path.read_bytes().splitlines()[1]
    path.write_bytes(line)
    loaded = Batch.load(path).episodes[0].trajectories
    assert json.dumps([row.tools for row in loaded]) == json.dumps([row.tools for row in rows])


def test_tools_that_were_never_kept_are_not_passed_off_as_none(caplog):
    records = to_messages(Batch.load(BATCH))
    assert {record["tools"] for record in records} == {None}
    calls = sum(any("tool_calls" in message for message in record["messages"]) for record in records)
    assert f"In {calls} rows: tool calls, but an earlier release did not keep their schemas" in caplog.text


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ('{"a": 1, "b": 1.0}', {"a": 1, "b": 1.0}),
        (" ", {}),
        ("[1]", {"input": "[1]"}),
        ("{x", {"input": "{x"}),
    ],
)
def test_arguments_are_an_object(text, arguments):
    [made] = exported(calling(READ, text))["messages"][1]["tool_calls"]
    assert json.dumps(made["function"]["arguments"]) == json.dumps(arguments)


def test_content_is_never_null():
    assert exported(chatting(answer=None))["messages"][1] == assistant("")


def test_the_records_share_nothing_with_the_batch():
    row = calling(READ, {"path": "a"})
    record = exported(row)
    record["tools"][0]["function"].clear()
    record["messages"][1]["tool_calls"].clear()
    assert READ["function"]
    assert row == calling(READ, {"path": "a"})


def test_images_stay_in_their_places(caplog):
    first, second = ([{"type": "image", "digest": blob_digest(data)}] for data in (b"first", b"second"))
    said = saying(user(first), assistant("A"), {"role": "tool", "content": second}, assistant("B"))
    pictured = structs.replace(said, images=seeing().images, tools=[READ])
    plain, record = to_messages([episode(1.0, chatting(), pictured)])
    urls = [message["content"][0]["image"] for message in record["messages"][::2]]
    assert [b64decode(url.removeprefix("data:image/png;base64,")) for url in urls] == [b"first", b"second"]
    assert plain["images"] == record["images"] == []
    assert "In 1 row: images and tools" in caplog.text
    with pytest.raises(ValueError, match="which the row lacks"):
        exported(said)


def varied():
    others = [chatting(answer=kind, kind=kind) for kind in ("branch", "superseded", "frozen")]
    return batch_of(
        episode(1.0, chatting(answer="best"), *others),
        episode(0.5, chatting(answer="cut", finish_reason="length")),
        episode(-1.0, chatting(answer="late"), status="timeout"),
        episode(1.0, chatting(answer="masked", mask=[0]), with_stray(chatting(answer="stray"))),
        episode(None, chatting(answer="unscored")),
        episode(None, chatting(answer="failed"), status="failed"),
    )


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ({}, "best branch cut late"),
        ({"select": "all"}, "best branch superseded cut late"),
        ({"select": "used", "min_reward": 0.5}, "best branch cut"),
        ({"select": "main", "drop_cut_off": True}, "best late"),
        ({"max_reward": 0}, "late"),
        ({"min_reward": 0, "max_reward": 0.5}, "cut"),
        ({"min_reward": 2}, ""),
    ],
)
def test_the_filter(wanted, expected, caplog):
    assert answers(to_messages(varied(), **wanted)) == expected.split()
    assert "1 row of a frozen agent" in caplog.text
    assert ("which a template ends as if it were whole" in caplog.text) == ("cut" in expected)


def test_a_batch_with_no_rewards_gives_the_episodes_that_ended_well():
    episodes = varied().episodes[-2:]
    assert answers(to_messages(episodes)) == ["unscored"]
    assert to_messages(episodes, min_reward=-9) == []


def test_an_agent_is_filtered_by_its_own_reward():
    assert answers(to_messages(debate_batch(), min_reward=1, max_reward=10)) == ["main", "branch"]


@pytest.mark.parametrize("wanted", [{"min_reward": float("nan")}, {"min_reward": 1, "max_reward": 0}])
def test_a_filter_that_nothing_could_pass_is_refused(wanted):
    with pytest.raises(ValueError, match="No reward is at least"):
        to_messages(varied(), **wanted)
