"""What finalize sends, and how much of it a replica takes on at once."""

import asyncio
import socket

import aiohttp
import msgspec
import pytest

from client_sdk.rows.tree import RowTree
from gateway_service.stores.redis import RedisStore
from tests.finalizing.logs import Log, game
from tools.support.gateway import user

MSGPACK = {"Accept": "application/msgpack"}


async def tree_of(session, query=""):
    answer = await session.gateway.request(
        "POST", f"{session.path}/finalize?form=tree{query}", headers=MSGPACK
    )
    return msgspec.msgpack.decode(answer.body, type=RowTree)


async def test_each_turn_is_sent_once_and_main_brings_only_its_own(gateway, store):
    session, log = await gateway.session(), game(10)
    aside = log.add(log.turns[0], image_bytes=100)
    log.add(log.turns[-2])
    await log.put(store, session)
    whole, main = await tree_of(session), await tree_of(session, "&select=main")
    assert [turn.id for turn in whole.turns] == [turn.id for turn in log.turns]
    assert (len(whole.leaves), list(whole.blobs)) == (12, aside.blobs())
    assert (len(main.leaves), len(main.turns), len(main.unselected_turns), main.blobs) == (1, 12, 11, {})
    trained = sum(len(turn.sampled) // 4 for turn in main.turns)
    assert main.dropped == {"unselected": sum(turn.sampled_tokens for turn in log.turns) - trained}
    assert await gateway.metric('gateway_dropped_tokens_total{reason="unselected"}') == 0


async def test_turns_that_are_rendered_afresh_repeat_nothing(gateway):
    session, messages = await gateway.session(history="template"), []
    for step in range(12):
        gateway.say(f"<think>Thought {step}.</think>Answer {step}.")
        messages.append(user(f"Question {step}."))
        messages.append(await session.chat(messages))
    tree, last_prompt = await tree_of(session), gateway.engine.log[-1].prompt
    assert len(tree.leaves) == 12
    assert sum(len(turn.context) // 4 for turn in tree.turns) < 1.5 * len(last_prompt)
    assert sum(len(turn.messages) // 4 for turn in tree.turns) < 1.5 * len(messages)
    assert str(tree.messages).count("Question 0.") == 1


@pytest.mark.parametrize("query", ["select=first", "form=forest"])
async def test_an_unknown_choice_is_refused_and_closes_nothing(gateway, query):
    session = await gateway.session()
    answer = await gateway.request("POST", f"{session.path}/finalize?{query}")
    assert answer.status == 400 and query.partition("=")[0] in answer.error["message"]
    assert (await session.summary())["status"] == "active"


@pytest.fixture
async def pictured(gateway, store):
    """Far more than the sockets hold."""
    session, log, last = await gateway.session(), Log(), None
    for _ in range(12):
        last = log.add(last, image_bytes=2**20)
    await log.put(store, session)
    yield session
    await gateway.request("DELETE", session.path)


@pytest.fixture
def fetched(monkeypatch):
    """The digests of each read of blobs."""
    reads, read = [], RedisStore.blobs

    async def blobs(self, session_id, digests):
        reads.append(digests)
        return await read(self, session_id, digests)

    monkeypatch.setattr(RedisStore, "blobs", blobs)
    return reads


async def stall(session, reads):
    """Asks for its rows, and reads none of them."""
    reader = socket.socket()
    reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    reader.connect(("127.0.0.1", int(session.gateway.url.rpartition(":")[2])))
    reader.sendall(f"GET {session.path}/rows HTTP/1.1\r\nHost: x\r\n\r\n".encode())
    async with asyncio.timeout(30):
        while not reads:
            await asyncio.sleep(0.01)
    return reader


async def test_large_answers_wait_for_room_and_small_ones_pass(
    start_gateway, redis_url, store, pictured, fetched, monkeypatch
):
    monkeypatch.setattr("gateway_service.runtime.room.LARGE_LANE_BYTES", 2**20)
    async with start_gateway("qwen3", redis=redis_url) as replica:
        small = await replica.session()
        await game(2).put(store, small)
        with await stall(pictured.on(replica), fetched):
            waiting = asyncio.create_task(pictured.on(replica).rows())
            assert len(await small.rows()) == 3
            assert not (await asyncio.wait([waiting], timeout=0.2))[0]
            assert len(fetched) < 12 and {len(digests) for digests in fetched} == {1}
        [row] = await waiting
        assert len(row.images) == 12

        fetched.clear()
        monkeypatch.setattr("gateway_service.http.rows.STALL_SECONDS", 0.5)
        with await stall(pictured.on(replica), fetched):
            async with asyncio.timeout(30):
                assert await pictured.on(replica).rows() == [row]


async def test_an_answer_whose_session_goes_meanwhile_is_cut_off(gateway, pictured):
    async with gateway.http.get(f"{gateway.url}{pictured.path}/rows", read_bufsize=1024) as answer:
        await gateway.request("DELETE", pictured.path)
        with pytest.raises(aiohttp.ClientPayloadError):
            await answer.read()
