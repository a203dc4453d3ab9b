"""What finalize sends, and how much of it a replica takes on at once."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
import msgspec
import pytest

from client_sdk.rows.tree import RowTree
from gateway_service.core.conversation import Message
from gateway_service.stores.redis import RedisStore
from tests.finalizing.logs import Log, game
from tools.support.gateway import user

MSGPACK = {"Accept": "application/msgpack"}


async def tree_of(session, query=""):
    answer = await session.gateway.request(
        "POST", f"{session.path}/finalize?form=tree{query}", headers=MSGPACK
    )
    return msgspec.msgpack.decode(answer.body, type=RowTree)


@pytest.mark.parametrize(("moves", "has_length"), [(2, True), (150, False)])
async def test_a_small_answer_states_its_length(gateway, store, moves, has_length):
    await game(moves).put(store, session := await gateway.session())
    answer = await gateway.request("GET", f"{session.path}/rows")
    assert len(answer.json["trajectories"]) >= moves
    assert answer.headers.get("content-length") == (str(len(answer.body)) if has_length else None)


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
    assert "select=main|used|all and form=rows|tree" in answer.error["message"]
    assert (await session.summary())["status"] == "active"


async def test_a_released_callers_stray_parameter_is_ignored(gateway, session):
    assert (await gateway.request("GET", f"{session.path}/rows?_=1")).status == 200
    assert (await gateway.request("POST", f"{session.path}/finalize?_=1")).status == 200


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


@asynccontextmanager
async def stalled(session):
    """Asks for its rows, and has read only how the answer begins."""
    async with session.gateway.http.get(
        f"{session.gateway.url}{session.path}/rows", read_bufsize=1024
    ) as answer:
        yield answer


@pytest.fixture(scope="module")
async def narrow(start_gateway, redis_url):
    """A replica with room for a few small answers, and too little for any large one."""
    async with AsyncExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("gateway_service.runtime.room.SMALL_LANE_BYTES", 6 * 2**20)
            patch.setattr("gateway_service.runtime.room.LARGE_LANE_BYTES", 2**20)
            replica = await stack.enter_async_context(start_gateway("qwen3", redis=redis_url))
        yield replica


async def test_large_answers_wait_for_room_and_small_ones_pass(narrow, store, pictured, fetched):
    pictured, small = pictured.on(narrow), await narrow.session()
    await game(2).put(store, small)
    async with asyncio.timeout(4), stalled(pictured), stalled(pictured):
        waiting = asyncio.create_task(pictured.rows())
        assert len(await small.rows()) == 3
        assert not (await asyncio.wait([waiting], timeout=0.2))[0]
        assert len(fetched) < 24 and {len(digests) for digests in fetched} == {1}
    [row] = await waiting
    assert len(row.images) == 12


async def test_a_stalled_reader_is_cut_off_only_for_one_who_waits(narrow, pictured, monkeypatch):
    pictured = pictured.on(narrow)
    monkeypatch.setattr("gateway_service.http.rows.STALL_SECONDS", 0.05)
    async with stalled(pictured) as answer:
        [row] = await pictured.rows()
        await asyncio.sleep(0.2)
        assert len((await answer.json())["blobs"]) == 12
    async with asyncio.timeout(30), stalled(pictured), stalled(pictured):
        assert await pictured.rows() == [row]


async def test_a_burst_reads_each_log_once_and_in_pages(narrow, store, monkeypatch):
    session, log, last, pages, read = await narrow.session(), Log(), None, [], RedisStore.read
    thought = {
        "sampled": bytes(4 * 2000),
        "logprobs": bytes(8 * 2000),
        "reply": Message("assistant", "Hmm. " * 2000),
    }
    for _ in range(10):
        last = log.turns[-1] = msgspec.structs.replace(log.add(last), **thought)
    await log.put(store, session)

    async def counted(*arguments, **keywords):
        tail = await read(*arguments, **keywords)
        pages.append(len(tail.entries))
        return tail

    monkeypatch.setattr(RedisStore, "read", counted)
    monkeypatch.setattr("gateway_service.runtime.finalizing.PAGE_BYTES", 120_000)
    for [row] in await asyncio.gather(*(session.rows() for _ in range(10))):
        assert [turn.id for turn in row.turns] == [turn.id for turn in log.turns]
    assert Counter(pages) == {4: 20, 2: 10}


async def test_an_answer_whose_session_goes_meanwhile_is_cut_off(gateway, pictured):
    async with stalled(pictured) as answer:
        await gateway.request("DELETE", pictured.path)
        with pytest.raises(aiohttp.ClientPayloadError):
            await answer.read()
