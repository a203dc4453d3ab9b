"""`buffer`, through a real gateway."""

import asyncio
import json
import random
import threading
import time
from collections import Counter
from contextlib import closing
from itertools import count, cycle

import aiohttp
import pytest

from client_sdk import (
    BatchFailed,
    GatewayClient,
    InfrastructureError,
    SamplesExhausted,
    SyncGatewayClient,
    TaskResult,
    mixed_rewards,
)
from tests.sdk.agents import ADMIN_KEY, REPLY, chat, giving, solve, until


def numbered(length=None):
    return ({"number": number} for number in (count() if length is None else range(length)))


def numbers_in(batch):
    return [group.sample["number"] for group in batch.groups]


async def drain(buffer, k):
    batches = []
    with pytest.raises(SamplesExhausted):
        while True:
            batches.append(numbers_in(await buffer.take(k)))
            buffer.step()
    return batches


class Agent:
    """Counts its episodes. One for which `waits(number, tries)` holds stays until it no longer does."""

    def __init__(self, waits=lambda number, tries: False):
        self.waits, self.began, self.ended, self.running, self.most = waits, Counter(), 0, 0, 0

    async def __call__(self, *, session, number, repeat_index):
        self.began[number] += 1
        tries = self.began[number]
        self.running += 1
        self.most = max(self.most, self.running)
        try:
            await chat(session)
            await until(lambda: not self.waits(number, tries))
            self.ended += 1
            return TaskResult(reward=repeat_index)
        finally:
            self.running -= 1


async def test_a_finite_source_gives_whole_groups_a_short_batch_and_an_end(client):
    agent = Agent()
    async with client.buffer(numbered(5), agent, n=3, concurrency=2, max_staleness=0) as buffer:
        batch = await buffer.take(2)
        assert [(e.sample_index, e.advantage) for e in batch.episodes] == [
            (index, advantage) for index in (0, 1) for advantage in (-1, 0, 1)
        ]
        ids = batch.episodes[0].main.response_ids
        assert "".join(batch.vocabulary.pieces[token] for token in ids).startswith(REPLY)
        assert await drain(buffer, 2) == [[2, 3], [4]]
        with pytest.raises(SamplesExhausted, match="gave out 5 groups"):
            await buffer.take(1)
    assert agent.most == 2


async def test_episodes_go_on_while_the_caller_blocks_its_loop(gateway, client):
    async def source():
        for sample in numbered():
            yield sample

    async def keep(group):
        return group.sample_index != 3

    async def trainer():
        options = {"concurrency": 1, "capacity": 4, "max_staleness": 3, "keep": keep}
        async with (
            GatewayClient(gateway.url, ADMIN_KEY) as own,
            own.buffer(source(), solve, **options) as buffer,
        ):
            await buffer.take(2)
            deadline = time.monotonic() + 60
            while buffer.stats()["buffer/ready"] < 4 and time.monotonic() < deadline:
                time.sleep(0.01)
            assert (buffer.stats()["buffer/ready"], buffer.stats()["buffer/running"]) == (4, 0)
            assert numbers_in(await buffer.take(4)) == [2, 4, 5, 6]

    # The gateway is served by this test's loop, so the trainer blocks another.
    await asyncio.to_thread(asyncio.run, trainer())


async def test_the_blocking_client_runs_a_buffer_on_the_loop_of_its_other_calls(gateway, client):
    loops = set()

    async def runner(*, session):
        loops.add(asyncio.get_running_loop())
        return await solve(session=session, repeat_index=0)

    def trainer():
        with SyncGatewayClient(gateway.url, ADMIN_KEY) as blocking:
            with blocking.buffer(numbered(), runner, max_staleness=0) as buffer:
                first = buffer.take(2)
                blocking.run_episode({}, runner)
                buffer.step()
                state = buffer.state_dict()
            with blocking.buffer(numbered(3), runner, state=state) as buffer:
                return numbers_in(first), numbers_in(buffer.take(2)), buffer.stats()["buffer/step"]

    assert await asyncio.to_thread(trainer) == ([0, 1], [2], 1)
    assert len(loops) == 1


async def test_stale_groups_are_stopped_and_run_again_with_the_new_weights(gateway, client):
    agent = Agent(waits=lambda number, tries: (number, tries) == (0, 1))
    async with client.buffer(numbered(2), agent, max_staleness=1) as buffer:
        await until(lambda: buffer.stats()["buffer/ready"] == 1 and agent.running == 1)
        buffer.step()
        gateway.engine.version = "2"
        buffer.step()
        batch = await buffer.take(2)
        assert [group.weight_versions for group in batch.groups] == [["2"], ["2"]]
        assert (agent.began, agent.ended, agent.running) == ({0: 2, 1: 2}, 3, 0)
        assert (buffer.stats()["buffer/stale"], buffer.stats()["buffer/staleness/max"]) == (2, 0)


async def test_take_waits_for_a_group_on_its_last_step(client):
    agent = Agent(waits=lambda number, tries: number == 0 and agent.ended < 2)
    async with client.buffer(numbered(), agent, max_staleness=1) as buffer:
        assert numbers_in(await buffer.take(1)) == [1]
        buffer.step()
        await until(lambda: agent.ended >= 2)
        assert numbers_in(await buffer.take(1)) == [0]
        assert (buffer.stats()["buffer/stale"], buffer.stats()["buffer/staleness/max"]) == (0, 1)


@pytest.mark.parametrize("seed", range(3))
async def test_cancelled_takes_and_restarts_lose_no_sample_and_repeat_none(client, seed):
    rng = random.Random(seed)
    given, state, ended = [], None, False
    while not ended:
        options = {"capacity": rng.randint(3, 5), "max_staleness": rng.choice([0, 1, None]), "state": state}
        async with client.buffer(numbered(14), solve, **options) as buffer:
            for _ in range(6):
                taking = asyncio.create_task(buffer.take(rng.randint(1, 3)))
                await asyncio.wait([taking], timeout=rng.choice([0, 0.01, None]))
                taking.cancel()
                try:
                    given += numbers_in(await taking)
                    buffer.step()
                except asyncio.CancelledError:
                    pass
                except SamplesExhausted:
                    ended = True
        state = json.loads(json.dumps(buffer.state_dict()))
    assert sorted(given) == list(range(14))


@pytest.mark.parametrize("by_closing_the_client", [False, True])
async def test_leaving_ends_runners_sessions_and_threads(gateway, client, by_closing_the_client):
    agent = Agent(waits=lambda number, tries: True)
    async with GatewayClient(gateway.url, ADMIN_KEY) as own, own.buffer(numbered(), agent, n=2) as buffer:
        taking = asyncio.create_task(buffer.take(1))
        await until(lambda: agent.running == 4)
        if by_closing_the_client:
            await own.close()
            assert (agent.running, await client.list_sessions()) == (0, [])
    assert (agent.running, await client.list_sessions()) == (0, [])
    assert "rollout-gateway" not in [thread.name for thread in threading.enumerate()]
    with pytest.raises(RuntimeError, match="closed"):
        await taking


async def test_a_source_that_waits_holds_up_no_episode(client):
    more = threading.Event()

    def source():
        yield {"number": 0}
        more.wait()

    async with client.buffer(source(), solve) as buffer:
        assert numbers_in(await buffer.take(1)) == [0]
    more.set()


async def test_errors_of_the_source_and_of_keep_reach_take(client):
    async def exits(group):
        raise SystemExit(3)

    cases = [
        (["text"], {}, TypeError, "Sample 0 must be a mapping"),
        ([{}], {"keep": lambda group: 1 / 0}, ZeroDivisionError, "division"),
        ([{}], {"keep": exits}, RuntimeError, "sys.exit"),
        ([{}], {"state": {"format_version": 1, "step": 0, "drawn": 2, "pending": []}}, ValueError, "has 1"),
        (cycle([{}]), {"keep": mixed_rewards, "give_up_after": 3}, BatchFailed, "3 groups in a row"),
    ]
    for source, options, kind, message in cases:
        async with client.buffer(source, solve, **options) as buffer:
            for _ in range(2):
                with pytest.raises(kind, match=message):
                    await buffer.take(2)


async def test_what_was_drawn_is_given_out_before_an_error_of_the_source(client):
    def broken_source():
        yield from numbered(3)
        raise OSError("The disk is gone")

    async with client.buffer(broken_source(), solve, max_staleness=None) as buffer:
        assert sorted(numbers_in(await buffer.take(2)) + numbers_in(await buffer.take(2))) == [0, 1, 2]
        for _ in range(2):
            with pytest.raises(OSError, match="The disk is gone"):
                await buffer.take(2)


@pytest.mark.parametrize(("lost", "keep"), [({0, 1}, None), ({1}, mixed_rewards)])
async def test_a_group_that_an_outage_spoiled_runs_again(gateway, client, lost, keep):
    tries = Counter()

    async def runner(*, session, number, repeat_index):
        tries[number, repeat_index] += 1
        if number == 1 and repeat_index in lost and tries[number, repeat_index] <= 9:
            raise InfrastructureError
        return await solve(session=session, repeat_index=repeat_index)

    async with (
        GatewayClient(gateway.url, ADMIN_KEY, patience=0.01) as hasty,
        hasty.buffer(numbered(3), runner, n=2, max_staleness=0, keep=keep) as buffer,
    ):
        assert await drain(buffer, 1) == [[0], [1], [2]]
        assert (buffer.stats()["buffer/lost"], buffer.state_dict()["pending"]) == (9, [])


async def test_a_sample_that_alone_is_always_lost_is_left_out_and_stays_pending(gateway, client):
    async def runner(*, session, number):
        if number == 0:
            raise ConnectionError
        return await solve(session=session, repeat_index=0)

    async with (
        GatewayClient(gateway.url, ADMIN_KEY, patience=0.01) as hasty,
        hasty.buffer(numbered(), runner, capacity=2, max_staleness=None) as buffer,
    ):
        while not buffer.stats()["buffer/failed"]:
            assert numbers_in(await buffer.take(1)) != [0]
        assert 0 in buffer.state_dict()["pending"]


@pytest.mark.parametrize("shared", ["aiohttp", "future", "wrapped"])
async def test_an_object_of_the_callers_loop_ends_the_buffer_and_is_never_scored(gateway, client, shared):
    loop = asyncio.get_running_loop()

    async def wait():
        await loop.create_future()

    async def runner(*, session):
        await chat(session)
        if shared == "aiohttp":
            await http.get(f"{session.base_url}/models")
        elif shared == "future":
            await wait()
        else:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(wait())

    def run_on_another_loop():
        with SyncGatewayClient(gateway.url, ADMIN_KEY) as blocking:
            return blocking.run_episode({}, runner, error_reward=-1)

    async def new_http():
        return aiohttp.ClientSession()

    # aiohttp notices the wrong loop only while its own runs no task, so that is not the gateway's loop.
    with closing(asyncio.new_event_loop()) as idle:
        http = await asyncio.to_thread(idle.run_until_complete, new_http())
        async with client.buffer([{}], runner, error_reward=-1) as buffer:
            with pytest.raises(RuntimeError, match=r"another event loop.*make that object inside the runner"):
                await buffer.take(1)
        episode = await asyncio.to_thread(run_on_another_loop)
        await asyncio.to_thread(idle.run_until_complete, http.close())
    assert (buffer.state_dict()["pending"], episode.status, episode.scored) == ([0], "failed", False)


async def test_an_error_that_only_quotes_one_of_a_loop_is_the_policys(client):
    runner = giving(RuntimeError("Its program said: <Lock> is bound to a different event loop"))
    async with client.buffer([{}], runner, error_reward=-1) as buffer:
        assert (await buffer.take(1)).groups[0].rewards == [-1]


async def test_a_failed_group_comes_only_beside_one_that_did_not(client, caplog):
    async def runner(*, session, number):
        await chat(session)
        return TaskResult(reward=1 / (number == 2))

    async with client.buffer(numbered(4), runner, max_staleness=0) as buffer:
        assert await drain(buffer, 2) == [[2, 3]]
        assert buffer.stats()["buffer/failed"] == 2
    assert "Sample 1 is left out" in caplog.text


@pytest.mark.parametrize("length", [None, 3])
async def test_a_dead_gateway_ends_the_buffer_and_uses_up_no_sample(start_gateway, gateway, length):
    async with start_gateway("smollm2", engine=gateway.engine) as dying:
        client = GatewayClient(dying.url, patience=0.05)
        opened = client.buffer(numbered(length), solve, capacity=1, max_staleness=0, give_up_after=4)
        buffer = await opened.__aenter__()
        await buffer.take(1)
    with pytest.raises(BatchFailed, match="Cannot reach the gateway"):
        await buffer.take(1)
    await opened.__aexit__(None, None, None)
    await client.close()
    state = buffer.state_dict()
    assert state["pending"] == list(range(1, state["drawn"])) != []


async def test_bad_arguments_are_refused_at_once(client):
    for options in [{"n": 0}, {"capacity": 0}, {"max_staleness": -1}, {"concurrency": 1.5}, {"state": {}}]:
        with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
            client.buffer([], solve, **options)
    for options in [{"keep": True}, {"session_id": "one"}, {"staleness": 1}]:
        with pytest.raises(TypeError, match=next(iter(options))):
            client.buffer([], solve, **options)
    async with client.buffer([], solve, capacity=2) as buffer:
        with pytest.raises(ValueError, match="needs a capacity of at least 3"):
            await buffer.take(3)
        with pytest.raises(ValueError, match="k must be"):
            await buffer.take(0)


async def test_a_stream_awaits_keep(client):
    async def is_odd(group):
        return group.sample_index % 2

    for keep in (is_odd, lambda group: asyncio.ensure_future(is_odd(group))):
        stream = client.stream_groups(numbered(4), solve, keep=keep)
        assert sorted([group.sample_index async for group in stream]) == [1, 3]
