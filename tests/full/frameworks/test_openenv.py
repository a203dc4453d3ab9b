import asyncio
import json
import socket
import subprocess

import pytest

from tests.full.frameworks.conftest import EXAMPLES, PROGRAMS
from tests.protocols.clients import call_text
from tests.support.ledger import assert_exact_and_once

EXAMPLE = ("guessing_tasks.csv", "openenv_agent.py:play")
SECRETS = (5, 2)
"""Of the seeds in the example's tasks."""


@pytest.fixture
async def environment(bare_env, gateway):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [
            PROGRAMS / "uvicorn",
            "--app-dir",
            EXAMPLES,
            "guessing_env:app",
            "--fd",
            str(listener.fileno()),
        ]
        server = subprocess.Popen(command, env=bare_env, pass_fds=[listener.fileno()])
        server.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        async with gateway.http.get(f"{server.url}/health") as answer:
            assert answer.status == 200
        yield server
    finally:
        server.kill()
        server.wait()


def guess(number):
    return call_text("act", number=number)


async def test_each_episode_is_one_exact_row_with_the_environments_reward(gateway, environment, run, say):
    say(guess(10), guess(3), guess(SECRETS[0]))
    say(*[guess(20)] * 5)
    say(guess("ten"), guess(SECRETS[1]))
    say(guess(1), "I give up.")
    episodes = await run(*EXAMPLE, "-n", "2", OPENENV_URL=environment.url)
    outcomes = [
        (one.reward_score, one.finished, [row.num_turns for row in one.trajectories]) for one in episodes
    ]
    assert outcomes == [(0.75, True, [3]), (-0.625, True, [5]), (1, True, [2]), (-0.125, False, [2])]
    assert_exact_and_once([one.main for one in episodes], gateway.engine.log)
    hints = [message["content"] for message in episodes[0].main.messages if message["role"] == "tool"]
    assert [json.loads(hint)["text"] for hint in hints] == ["Lower.", "Higher."]
    assert '"number"' in gateway.decode(episodes[0].main.prompt_ids)


async def test_an_environment_that_dies_costs_the_policy_nothing(gateway, environment, run):
    gateway.say(guess(10), hold=(dead := asyncio.Event()))
    running = asyncio.create_task(run(*EXAMPLE, "--error-reward", "-1", OPENENV_URL=environment.url))
    await gateway.engine.asked()
    environment.kill()
    environment.wait()
    dead.set()
    episodes = await running
    assert [(one.stop_reason, one.reward_score) for one in episodes] == [("infrastructure", None)] * 2
    assert "The environment failed" in episodes[0].error
