"""What `HarborRunner` needs of the SDK, and does without Harbor. tests/full/harbor has its trials."""

import asyncio
import sys
import threading

import pytest

from client_sdk import calling
from client_sdk.errors import InfrastructureError, SetupError
from client_sdk.runners import ray
from client_sdk.runners.harbor import HarborRunner


def test_without_harbor_one_line_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "harbor", None)
    cause = "Python 3.12 or later" if sys.version_info < (3, 12) else "not installed"

    with pytest.raises(ModuleNotFoundError, match=rf"\A.*{cause}.*pip install '\.\[harbor\]'\Z"):
        HarborRunner("terminus-2")


async def test_a_setup_error_ends_the_call_and_is_not_tried_again(client):
    calls = []

    async def runner():
        calls.append(1)
        raise SetupError("No sandbox")

    with pytest.raises(SetupError, match="No sandbox"):
        await client.run_batch([{}] * 5, runner, concurrency=1, retries=2)

    assert calls == [1]


async def test_a_cleanup_may_outlast_a_cancelled_runners_grace(client, monkeypatch):
    monkeypatch.setattr(calling, "GRACE_SECONDS", 0.01)
    cleaned = []

    async def clean():
        await asyncio.sleep(0.3)
        cleaned.append(True)

    async def runner():
        try:
            await asyncio.Event().wait()
        finally:
            await calling.uninterrupted(clean(), past_grace=True)

    episode = await client.run_episode({}, runner, timeout=0.05)

    assert (episode.status, cleaned) == ("timeout", [True])


async def test_a_runner_may_blame_the_infrastructure_for_its_timeout(client):
    async def runner():
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError as cancellation:
            raise cancellation from InfrastructureError("The image was still building.")

    episode = await client.run_episode({}, runner, timeout=0.05, timeout_reward=-1)

    assert (episode.status, episode.stop_reason, episode.reward_score) == ("failed", "infrastructure", None)
    assert "Not done after 0.05 seconds. The image was still building." in episode.error


@pytest.mark.parametrize("kind", [SetupError, calling.OutOfTime])
async def test_a_ray_worker_keeps_the_kind_of_an_ending(kind):
    async def runner():
        raise kind("As it was")

    with pytest.raises(kind, match=r"\AAs it was\Z"):
        await ray._until(threading.Event(), runner, {})
