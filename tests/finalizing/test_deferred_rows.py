"""Rows that share most of their turns are built when they are read, and behave as any others."""

import copy
import json
import pickle
import sys
from collections import Counter

import msgspec
import pytest
from aiohttp import web
from msgspec import structs

from client_sdk import Batch, GatewayRefusal, TaskResult, Trajectory, export
from client_sdk.deferred import Deferred
from client_sdk.records import SessionRows
from tests.finalizing.logs import game, playing
from tests.sdk.proxy import ANSWER, client_through, is_finalize

MOVES = 14
LARGE_FIELDS = ("prompt_ids", "response_ids", "response_mask", "response_logprobs", "messages", "turns")


def built_fields(rows):
    values = ((name, structs.asdict(row)[name]) for row in rows for name in LARGE_FIELDS)
    return Counter(name for name, value in values if not isinstance(value, Deferred) or value.source is None)


@pytest.fixture
async def session(gateway, store):
    session = await gateway.session()
    await game(MOVES, seed=1, rich=True).put(store, session)
    return session


@pytest.fixture
async def rows(client, session):
    rows = await client.finalize(session.session_id)
    assert not built_fields(rows)
    assert any(structs.asdict(row)["packed_experts"] for row in rows)
    return rows


@pytest.fixture
async def plain(gateway, session):
    answer = await gateway.request(
        "POST", f"{session.path}/finalize", headers={"Accept": "application/msgpack"}
    )
    sent = msgspec.msgpack.decode(answer.body, type=SessionRows)
    return [row.unpack(sent.blobs) for row in sent.trajectories]


async def test_they_compare_encode_and_copy_without_being_kept(rows, plain):
    assert type(rows) is list and all(isinstance(row, Trajectory) for row in rows)
    assert rows == plain and plain == rows and rows[1] != plain[2]
    assert not (rows[1] != plain[1] or plain[1] != rows[1] or rows[1] == structs.astuple(plain[1]))
    for encode in (repr, msgspec.json.encode, msgspec.msgpack.encode):
        assert encode(rows) == encode(plain)
    assert json.dumps(msgspec.to_builtins(rows)) == json.dumps(msgspec.to_builtins(plain))
    for other in (pickle.loads(pickle.dumps(rows)), copy.deepcopy(rows)):
        assert other == plain and {type(row) for row in other} == {Trajectory}
        assert built_fields(other) == built_fields(plain)
    assert not built_fields(rows)
    fields = structs.asdict(rows[1])
    assert fields["prompt_ids"] + fields["response_ids"] == plain[1].prompt_ids + plain[1].response_ids
    assert Trajectory(**fields).turns is rows[1].turns


async def test_no_python_code_runs_when_an_ordinary_row_is_read(plain):
    row, events = plain[0], []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        assert row.response_ids and row.kind
    finally:
        sys.setprofile(None)
    assert "call" not in events


async def test_a_change_stays_in_its_row(rows, plain):
    for row in (rows[3], plain[3]):
        shallow = copy.copy(row)
        row.response_ids[0] += 1
        row.messages[0]["content"] = "Changed."
        row.turns[0].reward = 5.0
        row.turns[0].weight_versions.clear()
        row.tools.append({})
        row.response_mask = [0] * len(row.response_ids)
        assert type(row.response_ids) is list and shallow.response_ids is row.response_ids
    assert rows == plain
    assert built_fields(rows) == {"response_ids": 1, "response_mask": 1, "messages": 1, "turns": 1}


@pytest.mark.parametrize("finished", [True, False])
async def test_a_run_builds_no_row(client, store, tmp_path, finished):
    runner = playing(store, game(MOVES), TaskResult(1.0, finished=finished, turn_rewards={"turn-2": 0.5}))
    options = {"n": 2, "mask_unfinished_episode": True}
    batch = await client.run_batch([{}], runner, progress=True, **options)
    async with client.buffer([{}], runner, **options) as buffer:
        taken = await buffer.take(1)
    batch.episodes[0].turns[-1].advantage = 3.0
    batch.save(tmp_path / "batch.jsonl")
    summary = batch.summary()
    assert not built_fields(row for one in (*batch.episodes, *taken.episodes) for row in one.trajectories)

    loaded = Batch.load(tmp_path / "batch.jsonl")
    assert (loaded, loaded.summary()) == (batch, summary)
    assert loaded.episodes[0].trajectories[-1].turns[-1].advantage == 3.0
    for exported in (export.to_skyrl, export.to_trl, export.to_messages):
        assert exported(batch) == exported(loaded)


def changed(path, value):
    def change(tree):
        *way, last = path
        for key in way:
            tree = tree[key]
        tree[last] = value

    return change


DAMAGE = {
    "does not go on from an earlier turn": changed(["turns", 5, "parent"], 5),
    "has a part of an id": changed(["turns", 5, "context"], b"123"),
    "ids and response_logprobs that differ": changed(["turns", 5, "logprobs"], b""),
    "ids and sampling_mask that differ": changed(["turns", 5, "columns"], {"sampling_mask": b"\7\0\0\0"}),
    "lacks a message": changed(["messages"], [{}]),
    "lacks a blob": changed(["blobs"], {}),
    "lacks its tools": changed(["tools"], []),
    "tools are no list": changed(["tools", 0], b"["),
    "repeats what no earlier turn has": changed(["turns", 0, "repeat"], {"turn": 0, "ids": 1, "messages": 0}),
    "ends in a turn that is not there": changed(["leaves", 3, "turn"], 999),
    r"Expected `int` >= 0 - at `\$.leaves\[3\].trains_from": changed(["leaves", 3, "trains_from"], -1),
}


async def test_a_damaged_tree_is_refused_at_finalize(gateway, session):
    def damage(request):
        assert is_finalize(request)
        tree = msgspec.msgpack.decode(request[ANSWER])
        changes.pop(0)(tree)
        return web.Response(body=msgspec.msgpack.encode(tree), content_type="application/msgpack")

    changes = list(DAMAGE.values())
    async with client_through(gateway, damage) as proxied:
        for fault in DAMAGE:
            with pytest.raises(GatewayRefusal, match=f"does not answer .*finalize as a gateway: .*{fault}"):
                await proxied.finalize(session.session_id)
