import asyncio
import os
from pathlib import Path

import psutil
import pytest

from client_sdk import Batch

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "examples"
PROGRAMS = ROOT / ".venv-frameworks/bin"


@pytest.fixture(scope="session")
def bare_env(tmp_path_factory):
    """An empty home, and none of the developer's variables."""
    if [name for name, interface in psutil.net_if_stats().items() if interface.isup] != ["lo"]:
        pytest.exit("The frameworks must not reach a network. Run them with `make test-frameworks`.", 1)
    return {"HOME": str(tmp_path_factory.mktemp("home")), "PATH": os.defpath}


@pytest.fixture
def run(gateway, bare_env, tmp_path):
    """Gives the episodes of `rollout-gateway run` on an example, run one at a time."""

    async def run(tasks, runner, *flags, **variables):
        words = ["run", EXAMPLES / tasks, EXAMPLES / runner, "--gateway", gateway.url, "--concurrency", "1"]
        process = await asyncio.create_subprocess_exec(
            PROGRAMS / "rollout-gateway", *words, *flags, cwd=tmp_path, env=bare_env | variables
        )
        try:
            await asyncio.wait_for(process.wait(), 300)
        finally:
            if process.returncode is None:
                process.kill()
        return Batch.load(tmp_path / "trajectories.jsonl").episodes

    return run


@pytest.fixture
def say(gateway):
    """Queues replies whose thought is spelled letter by letter, as no tokenizer would spell it."""

    def say(*texts):
        for text in texts:
            pieces = ["<think>\n", *"Let me see.", f"\n</think>\n\n{text}<|im_end|>"]
            gateway.engine.say([token for piece in pieces for token in gateway.encode(piece)])

    return say
