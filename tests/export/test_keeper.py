"""`WeightKeeper`, against workers that die, warm up and come back with their first weights."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from client_sdk import RolloutError
from client_sdk.export import WeightKeeper, push_weights
from tests.export.loading_engine import ADMIN_KEY, Worker, until

POLL = 0.005


@asynccontextmanager
async def keeping(*workers, **options):
    options = {"admin_key": ADMIN_KEY, "poll_seconds": POLL} | options
    keeper = WeightKeeper([worker.url for worker in workers], **options)

    async def push(version, **options):
        await asyncio.to_thread(keeper.push, "unseen", version, worker_folder=f"/{version}", **options)

    try:
        yield push
    finally:
        await asyncio.to_thread(keeper.close)


@pytest.fixture
async def workers():
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(Worker()) for _ in range(2)]


@pytest.fixture
def worker(workers):
    return workers[0]


@pytest.mark.parametrize(("lock", "key"), [(None, None), ("user", "user"), ("user", None)])
async def test_a_worker_that_restarts_gets_the_last_push_once_it_is_warm(workers, caplog, lock, key):
    worker, other = workers
    worker.api_key = lock
    async with keeping(worker, other, api_key=key) as push:
        await push(1)
        await push(2)
        worker.is_warm = False
        await worker.restart()
        await worker.watched()
        assert (worker.loaded, worker.is_paused) == ([], False)
        worker.is_warm = True
        await until(lambda: f"The weights '2' were pushed again to {worker.url}" in caplog.text)
        await worker.watched()
    assert (worker.version, worker.loaded, worker.is_paused) == ("2", ["/2"], False)
    assert other.loaded == ["/1", "/2"]
    assert caplog.text.count("see that api_key is that key") == (lock != key)


async def test_a_restart_behind_a_connection_that_lasts_is_seen_by_the_label(worker):
    async with keeping(worker) as push:
        await push(1)
        worker.version = "default"
        await until(lambda: worker.version == "1")


@pytest.mark.parametrize(("label", "kept"), [("base", "7"), ("3", "7"), ("8", "8")])
async def test_a_worker_that_starts_with_a_label_gets_the_push_if_it_had_that(worker, caplog, label, kept):
    worker.version = "base"
    async with keeping(worker) as push:
        await push(3)
        await push(7)
        await worker.restart(label)
        await until(lambda: "pushed again" in caplog.text or "left alone" in caplog.text)
    assert worker.version == kept


async def test_the_model_and_each_adapter_come_back(worker):
    async with keeping(worker) as push:
        for version, adapter in enumerate([None, "solver", "judge", "solver"]):
            await push(version, adapter=adapter)
        assert worker.loaded == ["/0", "/1", "/2", "/3"]
        await worker.restart()
        await until(lambda: worker.version == "3")
    assert worker.loaded == ["/0", "/2", "/3"]


@pytest.mark.parametrize("route", ["/pause_generation", "/update_weights_from_disk", "/continue_generation"])
async def test_a_push_outlives_a_worker_that_dies_in_it(workers, caplog, route):
    worker, other = workers
    reached = asyncio.Event()

    async def hang():
        reached.set()
        await asyncio.Event().wait()

    async with keeping(worker, other) as push:
        await push(1)
        worker.before[route] = hang
        pushing = asyncio.create_task(push(2))
        await reached.wait()
        await worker.stop()
        await pushing
        assert (other.version, other.is_paused) == ("2", False)
        assert "It gets the weights '2' when it is back" in caplog.text
        await push(3)
        await worker.restart()
        await until(lambda: worker.version == "3")
    assert (worker.loaded, worker.is_paused) == (["/3"], False)


async def test_a_worker_that_was_only_cut_off_is_not_left_paused(workers):
    worker, other = workers
    async with keeping(worker, other) as push:
        await push(1)
        worker.before["/flush_cache"] = asyncio.Event().wait
        pushing = asyncio.create_task(push(2))
        await until(lambda: not worker.before)
        await worker.stop()
        await pushing
        await worker.start()
        await until(lambda: worker.version == "2" and not worker.is_paused)


async def test_a_worker_that_is_silent_keeps_no_other_paused(workers):
    worker, other = workers
    async with keeping(worker, other) as push:
        await push(1)
        worker.thawed.clear()
        pushing = asyncio.create_task(push(2))
        await other.watched()
        assert not other.is_paused
        worker.thawed.set()
        await pushing


async def test_a_lost_connection_alone_costs_no_push_if_the_label_can_be_read(worker):
    async with keeping(worker) as push:
        await push(1)
        await worker.stop()
        await worker.start()
        await worker.watched()
    assert worker.loaded == ["/1"]


async def test_a_connection_that_closes_while_idle_in_a_repeat_causes_no_other(worker):
    async def close_it():
        worker.polled_on.close()

    worker.api_key = "user"
    async with keeping(worker) as push:
        await push(1)
        worker.before["/update_weights_from_disk"] = close_it
        await worker.restart()
        await until(lambda: worker.loaded)
        await worker.watched()
    assert worker.loaded == ["/1"]


async def test_a_push_waits_for_the_only_worker_and_brings_it_all_that_it_lost(worker, caplog):
    async with keeping(worker) as push:
        await push(1)
        await worker.stop()
        pushing = asyncio.create_task(push(2, adapter="solver"))
        await until(lambda: "It gets the weights '2' when it is back" in caplog.text)
        await worker.restart()
        await pushing
        assert (worker.loaded, worker.is_paused) == (["/1", "/2"], False)


async def test_no_worker_has_new_weights_while_another_samples_from_old_ones(workers):
    worker, other = workers
    async with keeping(worker, other) as push:
        worker.before["/pause_generation"] = (go := asyncio.Event()).wait
        pushing = asyncio.create_task(push(1))
        await until(lambda: other.is_paused)
        await other.watched()
        assert other.loaded == []
        go.set()
        await pushing


async def test_a_push_gives_up_on_workers_that_stay_away(worker):
    async with keeping(worker, restart_seconds=0.02) as push:
        await push(1)
        await worker.stop()
        with pytest.raises(RolloutError, match=r"No worker came back .*'2' within restart_seconds=0\.02"):
            await push(2)


async def test_the_first_push_fails_on_a_wrong_key_or_url(workers):
    worker, other = workers
    async with keeping(worker, admin_key="wrong") as push:
        with pytest.raises(RolloutError, match=r"answered 401.*admin_key"):
            await push(1)
    await other.stop()
    async with keeping(worker, other) as push:
        for _ in range(2):
            with pytest.raises(RolloutError, match=f"Cannot reach the worker at {other.url}"):
                await push(1)
    assert (worker.loaded, worker.is_paused) == ([], False)


async def test_a_load_that_is_refused_is_raised_or_logged(worker, caplog):
    async with keeping(worker) as push:
        await push(1)
        worker.missing = {"/1", "/2"}
        await worker.restart()
        await until(lambda: "No such folder" in caplog.text)
        with pytest.raises(RolloutError, match="No such folder"):
            await push(2)
        assert not worker.is_paused
        await push(3)
    assert worker.loaded == ["/3"]


async def test_a_push_follows_a_repeat_that_is_under_way(worker):
    async with keeping(worker) as push:
        await push(1)
        worker.before["/update_weights_from_disk"] = (go := asyncio.Event()).wait
        await worker.restart()
        await until(lambda: not worker.before)
        pushing = asyncio.create_task(push(2))
        await asyncio.wait([pushing], timeout=8 * POLL)
        assert (worker.loaded, pushing.done()) == ([], False)
        go.set()
        await pushing
        assert (worker.loaded, worker.version) == (["/1", "/2"], "2")


@pytest.mark.parametrize("from_this_process", [True, False])
async def test_a_later_push_by_other_means_is_never_undone(worker, caplog, from_this_process):
    worker.api_key = "user" if from_this_process else None
    async with keeping(worker) as push:
        await push(7)
        if from_this_process:
            await asyncio.to_thread(push_weights, worker.url, "unseen", 0, admin_key=ADMIN_KEY)
        else:
            worker.version = "0"
            await until(lambda: "Someone else must have pushed them" in caplog.text)
        await worker.restart()
        await worker.watched()
        assert worker.loaded == []
        await push(8)
        await worker.restart()
        await until(lambda: worker.version == "8")


async def test_a_keeper_that_is_closed_pushes_no_more(workers):
    worker, other = workers
    async with keeping(worker) as push:
        await push(1)
    async with keeping(other) as push:
        await push(1)
        await worker.restart()
        await other.watched()
    assert worker.loaded == []


@pytest.mark.parametrize(
    "options",
    [
        {"restart_seconds": -1},
        {"restart_seconds": "9m"},
        {"timeout": 0},
        {"poll_seconds": 0},
        {"poll_seconds": 5},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        WeightKeeper("http://worker:30000", **options)
