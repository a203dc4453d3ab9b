"""Real SGLang ends after a push, and starts again with its first weights."""

import asyncio
import os
import signal
from contextlib import ExitStack

import pytest

from gateway_service.engines.pool import EnginePool
from gateway_service.engines.waiting import WaitingRoom
from tests.engines.contract import STORY, STORY_OPENING, EngineUnderTest
from tests.engines.support import sample, spans
from tests.full.sglang.servers import router, server_on, sglang
from tools.support.processes import free_port


def kill_all(server):
    os.killpg(server.pid, signal.SIGKILL)


def kill_scheduler(server):
    [scheduler] = [
        child for child in server.children(recursive=True) if "schedul" in " ".join(child.cmdline())
    ]
    scheduler.kill()


ENDS = {
    "killed": (kill_all, False),
    "its scheduler dies": (kill_scheduler, False),
    "terminated": (lambda server: server.terminate(), False),
    "killed behind a router": (kill_all, True),
}


@pytest.mark.parametrize(("end", "routed"), ENDS.values(), ids=ENDS)
async def test_turns_wait_for_the_worker_and_then_for_its_weights(end, routed):
    port, options = free_port(), {"temperature": 0, "max_tokens": 100, "weight_version": "step-1"}

    def start():
        return EngineUnderTest(
            servers.enter_context(sglang("--admin-api-key", "a", port=port)), admin_key="a"
        )

    with ExitStack() as servers:
        engine = await asyncio.to_thread(start)
        url = servers.enter_context(router(engine.url)) if routed else engine.url
        async with EnginePool([url], room=WaitingRoom(900, 20)) as pool, asyncio.TaskGroup() as tasks:
            await engine.admin("/update_weight_version", new_version="step-1")
            replies = [tasks.create_task(sample(pool, STORY, stream=on, **options)) for on in (False, True)]
            await engine.running(2)
            end(server := server_on(port))
            while server.is_running() and server.status() != "zombie":
                if len(replies) < 10:
                    replies.append(tasks.create_task(sample(pool, STORY, **options)))
                await asyncio.sleep(1)
            replies.append(tasks.create_task(sample(pool, STORY, **options)))
            await asyncio.to_thread(start)
            while pool.workers()[0].weight_version != "default":
                await asyncio.sleep(0.1)
            assert not replies[-1].done()
            await engine.admin("/update_weight_version", new_version="step-1")
    for reply in (task.result() for task in replies):
        assert (reply.ids[: len(STORY_OPENING)], spans(reply)) == (STORY_OPENING, [("step-1", 0, 100)])
