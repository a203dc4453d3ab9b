"""What runs on the event loop, and how much runs beside it."""

import asyncio
import time
from contextlib import closing
from threading import get_ident

from gateway_service.core.checkpoints import checkpoint
from gateway_service.runtime import timeshare


async def test_small_work_that_is_only_kept_waiting_stays_on_the_event_loop():
    def work():
        time.sleep(2 * timeshare.ON_LOOP_SECONDS)
        checkpoint()
        return get_ident()

    with closing(timeshare.Timeshare()) as share:
        assert await share.run(work, small=True) == get_ident()


async def test_results_do_not_pile_up_behind_a_busy_event_loop(monkeypatch):
    monkeypatch.setattr(timeshare, "MOST_UNDER_WAY", 2)
    done = []
    with closing(timeshare.Timeshare()) as share:
        jobs = asyncio.gather(*(share.run(lambda: done.append(1), small=False) for _ in range(9)))
        await asyncio.sleep(0)
        time.sleep(0.05)
        untaken = len(done)
        await jobs
    assert untaken <= 2 < len(done)
