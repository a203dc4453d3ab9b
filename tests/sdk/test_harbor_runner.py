"""What `HarborRunner` needs of the SDK, and does without Harbor. tests/full/harbor has its trials."""

import asyncio
import sys

import pytest

from client_sdk import calling
from client_sdk.errors import SetupError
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
