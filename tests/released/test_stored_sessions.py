"""A session that the release left in Redis opens whole, and can be continued."""

import base64
import json
import struct

import msgspec
import pytest
import redis

from gateway_service.sessions.turns import decode_header, decode_turn, encode_header, encode_turn
from tests.released.comparing import as_json, less_additions
from tests.released.files import session_file
from tests.released.stories import CLIENTS, STORIES, appended, go_on, rendered
from tools.support.gateway import SessionUnderTest, user

PACKING = {"prompt_ids": "<i", "response_ids": "<i", "response_mask": "B", "response_logprobs": "<d"}

every_story = pytest.mark.parametrize("story", STORIES)


def recorded(story):
    sample = json.loads(session_file(story).read_bytes())
    return sample | {"hash": {name: base64.b64decode(value) for name, value in sample["hash"].items()}}


@pytest.fixture
def restore(current, redis_url):
    def restore(sample):
        with redis.Redis.from_url(redis_url) as client:
            client.delete(sample["key"])
            client.hset(sample["key"], mapping=sample["hash"])
        return SessionUnderTest(None, sample["rows"]["session_id"], "", "", sample["api_key"]).on(current)

    return restore


@every_story
async def test_it_has_the_same_summary_and_finalizes_to_the_same_rows(restore, story):
    sample = recorded(story)
    session = restore(sample)
    assert less_additions(await session.summary(), sample["summary"]) == sample["summary"]
    assert less_additions(await session.finalize(), sample["rows"]) == sample["rows"]


async def test_its_rows_gain_the_tools_that_their_prompts_show(current, restore):
    rows = await restore(recorded(appended)).rows()
    assert any(row.tools for row in rows)
    for row in rows:
        shown = current.decode(row.prompt_ids).partition("<tools>\n")[2].partition("</tools>")[0]
        assert row.tools == list(map(json.loads, shown.splitlines()))


@every_story
async def test_msgpack_carries_the_same_rows(current, restore, story):
    sample = recorded(story)
    path = f"{restore(sample).path}/finalize"
    response = await current.request("POST", path, headers={"Accept": "application/msgpack"})
    answer = msgspec.msgpack.decode(response.body)
    for row in answer["trajectories"]:
        for name, packing in PACKING.items():
            row[name] = [value for (value,) in struct.iter_unpack(packing, row[name])]
    assert less_additions(as_json(answer), sample["rows"]) == sample["rows"]


@pytest.mark.parametrize(("story", "client"), [*((appended, name) for name in CLIENTS), (rendered, "Chat")])
async def test_an_agent_goes_on_without_a_fork(restore, story, client):
    sample = recorded(story)
    session, state = restore(sample), sample["agents"][client]
    agent = CLIENTS[client](session)
    agent.options, agent.history = state["options"], state["history"]
    asked = await go_on(session, agent)
    assert asked == state["next_request"]
    assert (await session.summary())["forks"] == sample["summary"]["forks"]
    rows = await session.rows()
    assert len(rows) == len(sample["rows"]["trajectories"])
    assert rows[0].prompt_ids + rows[0].response_ids == asked["prompt"] + session.gateway.engine.log[-1].ids


async def test_only_its_own_key_opens_it_and_renews_it(current, restore, redis_url):
    sample = recorded(appended)
    key = restore(sample).api_key
    with redis.Redis.from_url(redis_url) as client:
        for sent, status in [(key + "0", 401), (key, 200), (key + "0", 401)]:
            client.expire(sample["key"], 100)
            assert (await current.request("GET", "/v1/models", key=sent)).status == status
            assert (client.ttl(sample["key"]) > 100) == (status == 200)


@every_story
def test_its_records_keep_every_key_and_value(story):
    fields = recorded(story)["hash"]
    assert json.loads(encode_header(decode_header(fields["header"]))) == json.loads(fields["header"])
    for position in range(1, int(fields["turns"]) + 1):
        # This model's replies never end with a token that must be dropped.
        turn = msgspec.msgpack.decode(fields[str(position)]) | {"drops_last_id": True}
        assert msgspec.msgpack.decode(encode_turn(decode_turn(msgspec.msgpack.encode(turn)))) == turn


async def test_a_later_format_is_refused_by_name(restore):
    sample = recorded(rendered)
    sample["hash"]["header"] = b'{"format": 999}'
    response = await restore(sample).ask([user("Hi.")])
    assert (response.status, "format 999" in response.error["message"]) == (409, True)
