"""Requests of one session share its copy and its reads, and each still gets its own answer."""

import asyncio
import random

import pytest

from client_sdk.records import Sampling, SessionOptions
from gateway_service.core.conversation import Message
from gateway_service.errors import SessionClosed, StoreUnavailable, UnknownSession, WrongKey
from gateway_service.runtime.replica import SessionCache
from gateway_service.sessions.turns import Header, Turn, decode_turn, encode_header
from gateway_service.stores.memory import MemoryStore
from gateway_service.stores.redis import open_redis
from tests.gateway.agents import talk
from tests.support.ledger import assert_exact_and_once
from tools.support.gateway import user
from tools.support.redis_server import RedisServer

SUB_AGENTS = 30


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr("gateway_service.runtime.replica.PAGE_BYTES", 2000)


@pytest.mark.parametrize("copy", ["none", "far behind", "too large", "lost head", "behind at the commit"])
async def test_sub_agents_read_their_session_once(start_gateway, copy):
    with RedisServer() as redis, redis.client() as client:
        async with (
            start_gateway(redis=redis.url, admin_key="admin") as other,
            start_gateway(
                redis=redis.url,
                admin_key="admin",
                engine=other.engine,
                cache_bytes=1000 if copy == "too large" else 2**30,
                keep_alive_seconds=0.05,
            ) as replica,
        ):
            session = await other.session()
            key, here = f"rollout-gateway:session:{session.session_id}", session.on(replica)

            async def grow():
                return await talk(session, [user("word " * 2000)], *["word " * 2000] * 5)

            async def sub_agents(history):
                for _ in range(SUB_AGENTS):
                    replica.say("Done.", hold=hold)
                tasks = ([*history, user(f"Task {number}.")] for number in range(SUB_AGENTS))
                await asyncio.gather(*map(here.chat, tasks))

            hold = asyncio.Event()
            if copy == "far behind":
                await talk(here, [user("Hi.")], "One.")
            if copy == "behind at the commit":
                asking = asyncio.create_task(sub_agents([]))
                await other.engine.asked(SUB_AGENTS)
            history = await grow()
            if copy == "lost head":
                before_the_turn = client.dump(key)
                await talk(here, [user("Hi.")], "Lost.")
                client.restore(key, 600_000, before_the_turn, replace=True)
                other.engine.log.pop()
            sent = client.info("stats")["total_net_output_bytes"]
            if copy == "behind at the commit":
                await asyncio.sleep(0.1)
            else:
                asking = asyncio.create_task(sub_agents(history))
            hold.set()
            await asking
            sent = client.info("stats")["total_net_output_bytes"] - sent
            assert sent < 1.5 * sum(map(len, client.hvals(key)))
            assert await replica.metric('gateway_forks_total{cause="message"}') >= SUB_AGENTS - 1
            assert_exact_and_once(await session.rows(), other.engine.log)


class SlowStore(MemoryStore):
    """Other tasks run before and after each call, for a number of steps that a seed decides."""

    def __init__(self, seed=0):
        super().__init__()
        self.choose, self.reads, self.entries_read, self.is_away = random.Random(seed), 0, 0, False

    async def _travel(self):
        for _ in range(self.choose.randrange(1, 8)):
            await asyncio.sleep(0)

    async def read(self, *arguments):
        self.reads += 1
        await self._travel()
        if self.is_away:
            raise StoreUnavailable("Away.")
        tail = await super().read(*arguments)
        self.entries_read += len(tail.entries)
        await self._travel()
        return tail

    async def append(self, *arguments):
        await self._travel()
        answer = await super().append(*arguments)
        await self._travel()
        return answer


def turn(name):
    return Turn(
        id=str(name),
        request=b"",
        messages=[],
        context=bytes(400),
        sampled=b"",
        logprobs=b"",
        reply=Message("assistant", "Yes."),
        finish_reason="stop",
        weight_versions=[],
        sampling=Sampling(),
    )


def if_active(header, status):
    if status != "active":
        raise SessionClosed(status)


async def create(store, name="s", key="key", turns=0):
    header = Header(format=1, api_key=key, created_at=0, model="", fingerprint="", options=SessionOptions())
    await store.create(name, key, encode_header(header), 600)
    await add_turns(store, range(turns), name)


async def add_turns(store, turn_ids, name="s"):
    """As another replica does."""
    cache = SessionCache(store, 0)
    session = await cache.open(name, if_active)
    for turn_id in turn_ids:
        await cache.commit(session, turn(turn_id))
    store.reads = store.entries_read = 0


async def stored_ids(store):
    return [decode_turn(entry).id for entry in (await MemoryStore.read(store, "s", b"")).entries]


@pytest.mark.parametrize("seed", range(20))
async def test_each_request_sees_the_log_as_of_its_arrival_whatever_the_others_do(seed):
    choose, lost = random.Random(seed), []
    await create(store := SlowStore(seed), turns=20)
    replicas = [SessionCache(store, size, on_lost=lambda _, turn: lost.append(turn)) for size in (0, 2**20)]

    async def request(number):
        for _ in range(choose.randrange(100 + 40 * seed)):
            await asyncio.sleep(0)
        replica, earlier = choose.choice(replicas), await stored_ids(store)
        if number % 5 == 0:
            with pytest.raises(WrongKey):
                await replica.open("s", if_active, ["wrong"])
            return
        session = await replica.open("s", if_active, [f"junk {number}", "key"])
        assert list(session.tree.turns)[: len(earlier)] == earlier
        await replica.commit(session, turn(f"new {number}"))
        assert f"new {number}" in session.tree.turns
        assert list(session.tree.turns) == (await stored_ids(store))[: len(session.tree.turns)]
        for _ in range(10):
            # A loss shows only as a head that the store lacks, so the head must cover all that the copy has.
            unread = (await MemoryStore.read(store, "s", session.log_head)).entries
            assert len(session.tree.turns) + len(unread) == (await store.counts("s")).turns
            await asyncio.sleep(0)

    requests = [asyncio.create_task(request(number)) for number in range(60)]
    for hung_up in choose.sample(requests, 15):
        for _ in range(choose.randrange(30)):
            await asyncio.sleep(0)
        hung_up.cancel()
    outcomes = await asyncio.gather(*requests, return_exceptions=True)
    assert [outcome for outcome in outcomes if isinstance(outcome, Exception)] == []
    assert outcomes.count(None) >= 45
    assert lost == []


async def crowd(cache, *keys):
    opened = await asyncio.gather(
        *(cache.open("s", if_active, [key]) for key in keys), return_exceptions=True
    )
    return [type(one) if isinstance(one, Exception) else len(one.tree.turns) for one in opened]


async def test_each_waiter_gets_its_own_refusal():
    await create(store := SlowStore(), turns=30)
    cache = SessionCache(store, 2**20)
    assert await crowd(cache, "wrong", "key", "wrong", "key") == [WrongKey, 30, WrongKey, 30]
    assert store.entries_read == 30

    await store.delete("s")
    assert await crowd(cache, "key", "wrong", "key") == [UnknownSession] * 3
    await create(store, key="later", turns=30)
    assert await crowd(cache, "later", "later", "key", "later") == [30, 30, WrongKey, 30]

    await store.close("s", "aborted")
    store.entries_read = 0
    assert await crowd(SessionCache(store, 2**20), "key", *["later"] * 9) == [WrongKey, *[SessionClosed] * 9]
    assert store.entries_read < 30


async def test_waiters_do_not_each_wait_for_a_store_that_is_away():
    await create(store := SlowStore())
    store.is_away = True
    assert await crowd(SessionCache(store, 2**20), *["key"] * 20) == [StoreUnavailable] * 20
    assert store.reads == 2


async def test_a_small_session_is_served_while_a_large_one_is_read():
    store = MemoryStore()
    await create(store, "large", turns=100)
    await create(store, "small", turns=1)
    cache = SessionCache(store, 2**20)
    large, small = (asyncio.create_task(cache.open(name, if_active)) for name in ("large", "small"))
    await small
    assert not large.done()
    assert len((await large).tree.turns) == 100


@pytest.mark.parametrize("is_lost", [False, True])
async def test_a_commit_stands_if_the_store_fails_just_after_it_and_a_loss_is_still_seen(is_lost):
    await create(store := SlowStore())
    lost = []
    cache = SessionCache(store, 2**20, on_lost=lambda _, turn: lost.append(turn.id))
    session = await cache.open("s", if_active)
    await add_turns(store, range(10))
    store.is_away = True
    await cache.commit(session, turn("last"))
    store.is_away = False
    if is_lost:
        await store.delete("s")
        await create(store, turns=10)
    await cache.audit("s")
    assert lost == ["last"] * is_lost
    assert list(session.tree.turns) == await stored_ids(store)


async def test_a_lost_turn_is_seen_also_where_its_copy_found_no_room(own_redis):
    async with open_redis(own_redis.url) as store:
        names, lost = [f"s{number}" for number in range(10)], []
        for name in names:
            await create(store, name)
        cache = SessionCache(store, 60_000, on_lost=lambda name, turn: lost.append((name, turn.id)))

        async def take_turns(turn_id):
            for name in names:
                await cache.commit(await cache.open(name, if_active), turn(turn_id))

        await take_turns("first")
        await take_turns("second")
        with own_redis.client() as redis:
            replicated = {key: redis.dump(key) for key in redis.keys("*session:*")}
            await take_turns("last")
            for key, value in replicated.items():
                redis.restore(key, 0, value, replace=True)
        for name in cache.ids():
            await cache.audit(name)
    assert sorted(lost) == [(name, "last") for name in names]


async def missed_share(store, cache, requests):
    store.entries_read = 0
    for name in requests:
        await cache.open(name, if_active)
    return store.entries_read / len(requests)


async def sessions_of_one_turn(store, count):
    """Their ids, and the size of a copy."""
    names = [f"s{number}" for number in range(count)]
    for name in names:
        await create(store, name, turns=1)
    return names, (await SessionCache(store, 0).open(names[0], if_active)).size


@pytest.mark.parametrize("short", [5, 10, 30])
@pytest.mark.parametrize("order", ["fixed", "shuffled", "in bursts"])
async def test_misses_grow_in_step_with_what_the_cache_is_short_of(order, short):
    names, size = await sessions_of_one_turn(store := SlowStore(), 100)
    cache, choose = SessionCache(store, (100 - short) * size), random.Random(short)

    def rounds(count):
        each = (choose.sample(names, 100) if order == "shuffled" else names for _ in range(count))
        return [name for one in each for name in one for _ in range(3 if order == "in bursts" else 1)]

    await missed_share(store, cache, rounds(2))
    assert 0 < await missed_share(store, cache, rounds(5)) <= 1.4 * short / 100


async def test_sessions_that_have_stopped_give_way():
    names, size = await sessions_of_one_turn(store := SlowStore(), 40)
    cache, old, new = SessionCache(store, 20 * size), names[:22], names[22:]
    await missed_share(store, cache, old * 3)
    await missed_share(store, cache, old[:18] * 4)
    assert await missed_share(store, cache, old[:18]) == 0
    await missed_share(store, cache, new)
    assert await missed_share(store, cache, new) == 0
