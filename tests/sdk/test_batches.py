import asyncio
import itertools
import sys
import threading
from contextlib import aclosing, suppress
from functools import partial

import pytest

from client_sdk import BatchFailed, GatewayClient, SyncGatewayClient, TaskResult, calling, mixed_rewards
from tests.sdk.agents import ADMIN_KEY, REPLY, chat, chat_blocking, giving, solve, until, user
from tools.support.gateway import trained_ids


class Hanging:
    """Hangs after one turn, unless its sample says `quick`."""

    def __init__(self):
        self.running = 0

    async def __call__(self, *, session, quick=False):
        await chat(session)
        self.running += 1
        try:
            await asyncio.sleep(0 if quick else 3600)
            return TaskResult(1)
        finally:
            self.running -= 1


async def test_rows_hold_what_the_engine_sampled(client, gateway):
    async def runner(*, session, raw_prompt):
        reply = await chat(session, user(raw_prompt))
        await chat(session, user(raw_prompt), reply, user("More"))
        return TaskResult(1)

    batch = await client.run_batch([{"raw_prompt": "Hi"}], runner)
    (row,), (first, second) = batch.episodes[0].trajectories, gateway.engine.log
    assert row.prompt_ids + row.response_ids == second.prompt + second.ids
    assert trained_ids(row) == first.ids + second.ids
    assert [logprob for logprob in row.response_logprobs if logprob] == first.logprobs + second.logprobs
    assert "".join(batch.vocabulary.pieces[token] for token in first.ids) == f"{REPLY}<|im_end|>"
    assert set(batch.vocabulary.pieces) == {*row.prompt_ids, *row.response_ids}


async def test_order_is_that_of_the_samples_not_of_finishing(client):
    ended = [asyncio.Event() for _ in range(7)]
    ended[6].set()

    async def runner(*, session, sample_index, repeat_index):
        await chat(session)
        await ended[(place := 2 * sample_index + repeat_index) + 1].wait()
        ended[place].set()
        return TaskResult(place)

    batch = await client.run_batch(({"name": name} for name in "abc"), runner, n=2)
    assert [(group.sample, group.rewards) for group in batch.groups] == [
        ({"name": "a"}, [0, 1]),
        ({"name": "b"}, [2, 3]),
        ({"name": "c"}, [4, 5]),
    ]


@pytest.mark.parametrize("error", [SystemExit(2), asyncio.CancelledError(), TimeoutError(), StopIteration()])
@pytest.mark.parametrize("blocking", [False, True])
async def test_no_exception_of_a_runner_sinks_the_batch(client, error, blocking):
    def runner(*, session, repeat_index):
        chat_blocking(session)
        if repeat_index == 0:
            raise error
        return TaskResult(1)

    batch = await client.run_batch(
        [{}], runner if blocking else giving(error, TaskResult(1)), n=2, timeout=600
    )
    assert [episode.status for episode in batch.episodes] == ["failed", "ok"]
    assert batch.episodes[0].main is not None


async def test_a_batch_in_which_all_fail_raises_and_keeps_its_episodes(client):
    with pytest.raises(BatchFailed, match=r"2 of 2 episodes failed.*KeyError: 'oops'") as raised:
        await client.run_batch([{}, {}], giving(KeyError("oops")))
    assert len(raised.value.batch.episodes) == 2


async def test_each_episode_gets_its_own_copy_of_the_sample(client):
    async def runner(*, session, raw_prompt, function, **kwargs):
        raw_prompt.append(await chat(session, *raw_prompt))
        return TaskResult(len(raw_prompt), extra_info=kwargs)

    sample = {"raw_prompt": [user("Hi")], "function": "any name will do"}
    batch = await client.run_batch([sample], runner, n=3, concurrency=1)
    assert batch.groups[0].rewards == [2, 2, 2]
    assert batch.episodes[2].result.extra_info == {"sample_index": 0, "repeat_index": 2}
    assert sample["raw_prompt"] == [user("Hi")]


async def test_concurrency_is_reached_and_not_passed(client):
    together, sessions = asyncio.Barrier(3), []

    async def runner(*, session):
        await chat(session)
        await together.wait()
        sessions.append(len(await client.list_sessions()))
        return TaskResult(1)

    await client.run_batch([{}] * 3, runner, n=3, concurrency=3)
    assert max(sessions) == 3


async def test_blocking_runners_all_run_at_once(client):
    def runner(barrier, *, session):
        chat_blocking(session)
        barrier.wait(120)
        return TaskResult(1)

    batch = await client.run_batch([{}], partial(runner, threading.Barrier(40)), n=40)
    assert batch.summary()["ok"] == 40


@pytest.mark.parametrize("reward", [None, -1.0])
async def test_an_episode_that_runs_out_of_time_keeps_its_rows(client, reward):
    async def runner(*, session):
        # Ends its turn even once the time is up, so that a slow machine changes nothing.
        turn = asyncio.create_task(chat(session))
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(3600)
        await turn

    episode = await client.run_episode({}, runner, timeout=0.05, timeout_reward=reward, scorer=lambda: 5)
    assert (episode.status, episode.finished, episode.reward_score) == ("timeout", False, reward)
    assert (episode.main.finished, episode.main.reward_score, episode.main.num_turns) == (False, reward, 1)


async def test_runners_that_will_not_stop_are_left_behind(client, monkeypatch, caplog):
    monkeypatch.setattr(calling, "GRACE_SECONDS", 0.05)
    release = threading.Event()

    async def stubborn():
        while not release.is_set():
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0.01)

    runners = {"thread": lambda: release.wait(), "task": stubborn}
    batch = await client.run_batch(
        [{"data_source": name} for name in runners], runners, timeout=0.1, timeout_reward=1
    )
    release.set()
    assert [(episode.status, episode.reward_score) for episode in batch.episodes] == [("timeout", None)] * 2
    assert "after it was cancelled" in caplog.text


async def test_cancelling_twice_still_leaves_nothing(client):
    runner = Hanging()
    task = asyncio.create_task(client.run_batch([{}] * 4, runner, n=2, concurrency=4))
    await until(lambda: runner.running == 4)
    while not task.done():
        task.cancel()
        await asyncio.sleep(0)
    assert (task.cancelled(), runner.running, await client.list_sessions()) == (True, 0, [])


@pytest.mark.parametrize("steps", range(0, 40, 3))
async def test_cancelling_while_sessions_are_being_made_leaves_none(client, steps):
    task = asyncio.create_task(client.run_episode({}, Hanging()))
    for _ in range(steps):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert await client.list_sessions() == []


async def test_a_stream_draws_lazily_and_closing_it_cancels_the_rest(client):
    runner, drawn = Hanging(), itertools.count()
    samples = ({"quick": index == 1} for index in drawn)
    async with aclosing(client.stream_groups(samples, runner, n=2, concurrency=4)) as groups:
        assert (await anext(groups)).sample_index == 1
    assert (runner.running, await client.list_sessions()) == (0, [])
    assert next(drawn) <= 3


async def test_closing_the_client_ends_a_forgotten_stream(client, gateway):
    runner = Hanging()
    async with GatewayClient(gateway.url, ADMIN_KEY) as other:
        stream = other.stream_groups([{}, {"quick": True}, {}], runner)
        await anext(stream)
    assert (runner.running, await client.list_sessions()) == (0, [])


async def test_a_source_that_waits_does_not_hold_back_finished_groups(client):
    async def samples():
        yield {}
        await asyncio.Event().wait()

    async with aclosing(client.stream_groups(samples(), solve, n=2)) as groups:
        assert (await anext(groups)).rewards == [0, 1]


async def test_dynamic_sampling_keeps_only_mixed_groups(client):
    async def runner(*, session, sample_index, repeat_index):
        await chat(session)
        return TaskResult(repeat_index * (sample_index % 2))

    groups = client.stream_groups([{}] * 6, runner, n=2, keep=mixed_rewards)
    assert sorted([group.sample_index async for group in groups]) == [1, 3, 5]


@pytest.mark.parametrize(("outcome", "keep"), [(KeyError(), None), (TaskResult(0), mixed_rewards)])
async def test_an_endless_stream_that_gives_nothing_raises(client, outcome, keep):
    groups = client.stream_groups(
        itertools.repeat({}), giving(outcome), keep=keep, give_up_after=3, concurrency=2
    )
    with pytest.raises(BatchFailed, match="3 groups in a row"):
        [group async for group in groups]


async def test_a_group_knows_its_oldest_and_newest_weights(client, gateway):
    async def runner(*, session, repeat_index):
        gateway.engine.version = ["10", "9", "default"][repeat_index]
        return await solve(session=session, repeat_index=repeat_index)

    (group,) = (await client.run_batch([{}], runner, n=3, concurrency=1)).groups
    assert (group.oldest_version, group.newest_version) == ("default", "10")


async def test_select_and_the_summary_account_for_every_token(client, gateway):
    async def runner(*, session):
        gateway.say("A reply that is too long for the cap")
        await chat(session, user("Hi"))
        reply = await chat(session, user("Hi"))
        await chat(session, user("Hi"), reply, user("More"))
        await chat(session, user("A title"))
        return TaskResult(1, 1)

    async def run(select):
        return await client.run_batch([{}], runner, select=select, sampling={"max_tokens": 5})

    for select, kinds, dropped in [("main", 1, 8), ("used", 2, 5), ("all", 3, 0)]:
        batch = await run(select)
        assert [row.kind for row in batch.episodes[0].trajectories] == ["main", "branch", "superseded"][
            :kinds
        ]
        assert (batch.summary()["tokens/trained"], batch.summary()["tokens/dropped"]) == (
            14 - dropped,
            dropped,
        )
    expected = {"episodes": 1, "rows": 3, "turns": 4, "forks": 2, "truncations": 1, "metrics/acc": 1}
    assert expected.items() <= batch.summary().items()


async def test_the_progress_bar_goes_to_standard_error(client, capsys):
    await client.run_batch([{}], solve, n=2, progress=True)
    printed = capsys.readouterr()
    assert "2/2" in printed.err and "mean reward 0.500" in printed.err
    assert "Episodes" not in printed.out


async def test_the_blocking_client_does_the_same_on_one_loop(client, gateway):
    loops = set()

    async def runner(*, session, repeat_index):
        loops.add(asyncio.get_running_loop())
        return await solve(session=session, repeat_index=repeat_index)

    def train():
        with SyncGatewayClient(gateway.url, ADMIN_KEY) as blocking:
            assert blocking.run_batch([{}], runner, n=2).groups[0].rewards == [0, 1]
            assert blocking.run_episode({}, runner, repeat_index=3).reward_score == 3
            assert next(blocking.stream_groups(itertools.repeat({}), runner, n=2, concurrency=2)).rewards == [
                0,
                1,
            ]
            with blocking.session() as session:
                chat_blocking(session)
                assert blocking.finalize(session)[0].num_turns == 1
            assert blocking.list_sessions() == []
        with pytest.raises(RuntimeError, match="closed"):
            blocking.list_sessions()

    await asyncio.to_thread(train)
    assert len(loops) == 1


async def test_ctrl_c_in_a_blocking_call_leaves_nothing(client, gateway):
    program = f"""
import asyncio, os, signal
from client_sdk import SyncGatewayClient
signal.signal(signal.SIGINT, signal.default_int_handler)
async def runner(repeat_index):
    if repeat_index == 3:
        os.kill(os.getpid(), signal.SIGINT)
    await asyncio.sleep(3600)
client = SyncGatewayClient({gateway.url!r}, {ADMIN_KEY!r})
try:
    client.run_batch([{{}}], runner, n=4)
except KeyboardInterrupt:
    print(client.list_sessions())
"""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", program, stdout=pipe, stderr=pipe)
    assert await process.communicate() == (b"[]\n", b"")
