"""With `history="template"`, a turn stores and holds only what is new, and is read back as it was."""

import random
import sysconfig
import tracemalloc
from functools import cache
from pathlib import Path

import pytest
from msgspec.structs import replace

from client_sdk.records import NEUTRAL_SAMPLING, SessionOptions
from gateway_service.core.conversation import NO_TOOLS, Image, Message, Text, ToolCall
from gateway_service.core.tokens import pack_ids
from gateway_service.runtime.replica import SessionCache, SessionCopy
from gateway_service.sessions.matching import request_chain
from gateway_service.sessions.turns import Frame, Header, Turn, encode_header
from gateway_service.stores.base import HistoryLost
from gateway_service.stores.redis import open_redis
from tests.gateway.agents import call_text
from tests.support.ledger import assert_exact_and_once
from tools.support.gateway import system, tool_result, user

OPTIONS = SessionOptions(history="template")
HEADER = Header(
    format=1, api_key="key", created_at=0, model="", fingerprint="", options=OPTIONS, takes_revisions=True
)


@cache
def prose():
    return (Path(sysconfig.get_path("stdlib")) / "_pydecimal.py").read_text()


def passage(number, length):
    return prose()[number * 1500 :][:length]


def edited(choose, items, new):
    """Stretches are cut, moved, repeated and put in."""
    for _ in range(choose.choice([0, 0, 1, 3])):
        start, end = sorted(choose.randint(0, len(items)) for _ in range(2))
        before, middle, after = items[:start], items[start:end], items[end:]
        choices = [before + after, before + after + middle, before + middle[:3] + middle + after]
        items = choose.choice([*choices, before + new() + middle + after])
    return items + new()


def random_turn(choose, earlier):
    def text():
        return choose.choice(
            ["", "Go on.", "ab" * choose.randrange(200), "世界🌍" + passage(choose.randrange(9), 400)]
        )

    def message():
        content = choose.choice([text(), text() + text(), (Text(text()), Image("ab", "image/png", 1, 2))])
        calls = choose.choice([(), (ToolCall("1", "edit", text(), choose.choice(["", "own"])),)])
        return Message(choose.choice(["user", "assistant"]), content, text(), calls)

    def ids():
        return choose.choices(range(choose.choice([1, 2, 150_000])), k=choose.choice([0, 1, 17, 200]))

    like = choose.choice(earlier) if earlier else None
    parent = choose.choice([None, choose.choice(earlier)]) if earlier else None
    messages = edited(choose, [*like.messages, like.reply] if like else [], lambda: [message()])
    messages = messages[choose.choice([0, 0, 0, len(messages)]) if parent else 0 :]
    digests = [*([b"earlier"] if parent else []), *(one.digest for one in messages)]
    chain = request_chain(NO_TOOLS.digest, {}, None, digests)
    return Turn(
        id="",
        request=chain[-1],
        links=b"".join(chain[1:-1]),
        parent_id=parent and parent.id,
        echoed_id=choose.choice([None, like and like.id]),
        frame=None if parent else Frame(text().encode(), choose.choice([b"{}", b'{"a":1}'])),
        messages=messages,
        context=edited(choose, like.context + like.sampled if like else b"", lambda: pack_ids(ids())),
        sampled=pack_ids(ids()),
        logprobs=choose.randbytes(8),
        reply=message(),
        finish_reason="stop",
        weight_versions=[],
        sampling=NEUTRAL_SAMPLING,
    )


def fields_of(turn):
    return [getattr(turn, name) for name in (*Turn.__struct_fields__, "context_tokens")]


async def opened(cache, name):
    return await cache.open(name, lambda *_: None)


async def test_what_replicas_store_side_by_side_is_read_back_as_the_same_turns(redis_url):
    async with open_redis(redis_url) as store:
        for seed in range(12):
            choose, name, turns = random.Random(seed), f"revisions-{seed}", {}
            await store.create(name, HEADER.api_key, encode_header(HEADER), 60)
            caches = [SessionCache(store, 2**30) for _ in range(3)]
            copies = [await opened(cache, name) for cache in caches]
            for number in range(30):
                # Each copy is behind by what the others have stored since its own last turn.
                cache, copy = choose.choice(list(zip(caches, copies, strict=True)))
                turn = random_turn(choose, [turns[known] for known in copy.tree.turns])
                turn = turns[f"t{number}"] = replace(turn, id=f"t{number}")
                await cache.commit(copy, turn)
            for cache in (*caches, SessionCache(store, 0)):
                read = (await opened(cache, name)).tree.turns.values()
                assert list(map(fields_of, read)) == list(map(fields_of, turns.values())), seed
            assert any(turn.shares_context for turn in read)


async def test_no_turn_is_stored_as_a_revision_of_one_that_the_store_has_lost(own_redis, monkeypatch):
    monkeypatch.setattr("gateway_service.runtime.replica.UNREVISED_BYTES", 0)
    choose = random.Random(0)
    first, second = (replace(random_turn(choose, []), id=name) for name in "ab")
    async with open_redis(own_redis.url) as store:
        await store.create("lost", HEADER.api_key, encode_header(HEADER), 60)
        cache = SessionCache(store, 2**30)
        copy = await opened(cache, "lost")
        with own_redis.client() as redis:
            [key] = redis.keys("*session:lost")
            before = redis.dump(key)
            await cache.commit(copy, first)
            redis.restore(key, 0, before, replace=True)
        with pytest.raises(HistoryLost):
            await cache.commit(copy, second)
        await cache.commit(await opened(cache, "lost"), second)
        assert list((await opened(SessionCache(store, 0), "lost")).tree.turns) == ["b"]


def masking(history):
    old = [
        message | {"content": "(cut)"} if message["role"] == "user" else message for message in history[:-9]
    ]
    return old + history[-9:]


SENT = {
    "whole": lambda history: history,
    "with old output cut": masking,
    "in a sliding window": lambda history: history[:1] + history[1:][-11:],
    "under a clock": lambda history: [system(f"It is {len(history)}. {history[0]['content']}"), *history[1:]],
    "as one message": lambda history: [user("\n".join(message["content"] for message in history))],
}


@pytest.mark.parametrize(("sent", "calls"), [*((name, 0) for name in SENT), ("whole", 2)])
async def test_a_token_is_stored_and_held_once(start_gateway, redis_url, sent, calls):
    tools = [{"type": "function", "function": {"name": "edit", "description": passage(90, 6000)}}]
    async with start_gateway(redis=redis_url) as gateway, open_redis(redis_url) as store:
        session = await gateway.session(history="template")
        histories = [[system(passage(80 + agent * 4, 4000)), user("Begin.")] for agent in range(2)]
        for number in range(28):
            history, answer = histories[number % 2], call_text(path="a") if number % 3 < calls else "Done."
            gateway.say(f"<think>\n{passage(number, 1500)}\n</think>\n\n{answer}")
            reply, said = await session.chat(SENT[sent](history), tools=tools), passage(40 + number, 1500)
            history += [reply, tool_result(reply["tool_calls"][0], said) if answer != "Done." else user(said)]
        tail = await store.read(session.session_id, b"")
        assert_exact_and_once(await session.rows(), gateway.engine.log)
    late = range(20, 28)
    tokens = sum(len(gateway.encode(passage(number, 1500) + passage(38 + number, 1500))) for number in late)
    assert sum(len(tail.entries[number]) for number in late) < 20 * tokens

    tracemalloc.start()
    copy = SessionCopy.from_whole(session.session_id, tail)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < copy.size < 2.5 * held
    if sent != "as one message":
        assert held < 2.5 * sum(map(len, tail.entries))
