"""However and whenever a trial is cancelled, its sandboxes are gone by the time the call returns."""

import asyncio

import pytest

from client_sdk import calling
from tests.full.harbor.sandbox import Sandbox
from tests.full.harbor.tasks import SEPARATE, SOLVE, write_task


def pause_at(step, sandbox_number=1):
    """Gives an event that is set there. Each sandbox then takes longer to stop than a runner's grace."""
    reached = asyncio.Event()

    async def pause(sandbox):
        if len(Sandbox.started) >= sandbox_number and not reached.is_set():
            reached.set()
            await asyncio.sleep(1 if step in ("start", "stop") else 600)

    async def slow_stop(sandbox):
        await (pause(sandbox) if step == "stop" else asyncio.sleep(0.5))

    Sandbox.before |= {step: pause, "stop": slow_stop}
    return reached


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(calling, "GRACE_SECONDS", 0.1)


@pytest.mark.parametrize(
    ("step", "config", "sandbox_number"),
    [
        ("start", "", 1),
        ("tmux new-session", "", 1),
        (SOLVE, "", 1),
        ("download_dir", "", 1),
        ("test-stdout.txt", "", 1),
        ("stop", "", 1),
        ("stop", SEPARATE, 1),
        ("start", SEPARATE, 2),
        ("test-stdout.txt", SEPARATE, 2),
        ("stop", SEPARATE, 2),
    ],
)
async def test_cancelling_leaves_no_sandbox(
    client, harbor, tmp_path, sandboxes, step, config, sandbox_number
):
    reached = pause_at(step, sandbox_number)
    call = asyncio.create_task(client.run_batch([write_task(tmp_path / "t", config=config)], harbor()))
    await asyncio.wait_for(reached.wait(), 60)
    assert len(list(sandboxes.iterdir())) == 1

    while not call.done():
        call.cancel()
        await asyncio.sleep(0.05)

    assert call.cancelled()
    assert list(sandboxes.iterdir()) == []
    assert len(Sandbox.started) == sandbox_number


async def test_closing_a_buffer_leaves_no_sandbox(client, gateway, harbor, tmp_path, sandboxes):
    async def hang(sandbox):
        await asyncio.sleep(600)

    Sandbox.before[SOLVE] = hang

    async with client.buffer([write_task(tmp_path / "t")], harbor(), n=2), asyncio.timeout(60):
        while len(gateway.engine.log) < 2:
            await asyncio.sleep(0.05)
        assert len(list(sandboxes.iterdir())) == 2

    assert list(sandboxes.iterdir()) == []
