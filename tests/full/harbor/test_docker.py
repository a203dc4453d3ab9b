"""Harbor's own `DockerEnvironment`, over a script that stands in for `docker`."""

import asyncio
import json
import os
import signal
import sys

import pytest
from harbor.agents.terminus_2.terminus_2 import Terminus2

from client_sdk import calling
from client_sdk.runners.harbor import HarborRunner
from tests.full.harbor.tasks import write_task
from tests.sdk.conftest import CommandLine

# A container is a file. A command for which there is a file `hold-NAME` waits until that is gone.
DOCKER = """#!/bin/bash
cd "$(dirname "$0")"
hold() { touch "began-$1"; while [ -e "hold-$1" ]; do sleep 0.05; done; }
case "$3" in *verifier*) role=verifier;; *) role=agent;; esac
case " $* " in
*" exec "*"sleep 600"*) exec sleep 600;;
*" exec "*"tmux new-session"*) hold setup;;
*" exec "*test-stdout.txt*) for logs in ../trials/*/verifier; do echo 0.25 > "$logs/reward.txt"; done;;
*" exec "*) ;;
*" up "*) hold "up-$role"; touch "container-$role" "ended-up-$role";;
*" down --rmi "*) hold "down-$role"; rm -f "container-$role";;
*Arch*) echo linux/amd64;;
*) echo linux;;
esac
"""
START_SECONDS = "client_sdk.runners.harbor.sandboxes.START_SECONDS"
IMAGE = '[environment]\ndocker_image = "x"\n'
SEPARATE = '[verifier]\nenvironment_mode = "separate"\n[verifier.environment]\ndocker_image = "x"'
ROLES = ["agent", "verifier"]
CONFIG = {"agent": {"kwargs": {"max_turns": 1, "record_terminal_session": False}}}


class Docker:
    def __init__(self, folder):
        self.folder = folder

    @property
    def containers(self):
        return [path.name for path in self.folder.glob("container-*")]

    def hold(self, name):
        (self.folder / f"hold-{name}").touch()

    def release(self):
        for path in self.folder.glob("hold-*"):
            path.unlink()

    async def until(self, mark):
        async with asyncio.timeout(60):
            while not (self.folder / mark).exists():
                await asyncio.sleep(0.05)


@pytest.fixture
async def docker(tmp_path, monkeypatch):
    docker = Docker(tmp_path / "bin")
    docker.folder.mkdir()
    (docker.folder / "docker").write_text(DOCKER)
    (docker.folder / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", f"{docker.folder}:{os.environ['PATH']}")
    monkeypatch.setattr(calling, "GRACE_SECONDS", 0.1)
    yield docker
    docker.release()
    await asyncio.sleep(0.3)


@pytest.fixture
def cancel_in(client, docker, tmp_path):
    async def cancel_in(step, config=""):
        docker.hold(step)
        task = write_task(tmp_path / "t", config=IMAGE + config)
        call = asyncio.create_task(client.run_episode(task, HarborRunner("terminus-2", config=CONFIG)))
        await docker.until(f"began-{step}")
        call.cancel()
        return call

    return cancel_in


@pytest.mark.parametrize(("step", "config"), [("up-agent", ""), ("up-verifier", SEPARATE)], ids=ROLES)
async def test_a_container_that_is_starting_is_waited_for_and_removed(docker, cancel_in, step, config):
    call = await cancel_in(step, config)
    await asyncio.wait([call], timeout=1)

    docker.release()
    await asyncio.wait([call])
    await docker.until(f"ended-{step}")

    assert (call.cancelled(), docker.containers) == (True, [])


async def test_a_start_that_outlasts_the_wait_is_named(cancel_in, monkeypatch, caplog):
    monkeypatch.setattr(START_SECONDS, 0.1)

    await asyncio.wait([await cancel_in("up-agent")])

    assert "harbor-trials/t__" in caplog.text
    assert "may be left" in caplog.text


async def test_no_other_command_is_waited_for(docker, cancel_in, monkeypatch, caplog):
    monkeypatch.setattr(START_SECONDS, 3600)

    call = await cancel_in("setup")
    await asyncio.wait([call], timeout=50)

    assert (call.cancelled(), docker.containers) == (True, [])
    assert "may be left" not in caplog.text


@pytest.mark.parametrize(("step", "config"), [("down-agent", ""), ("down-verifier", SEPARATE)], ids=ROLES)
async def test_a_terminals_ctrl_c_that_kills_a_down_leaves_no_container(
    gateway, docker, tmp_path, step, config
):
    write_task(tmp_path / "t", config=IMAGE + config)
    docker.hold(step)
    cli = CommandLine(tmp_path, gateway.url)
    process = await asyncio.create_subprocess_exec(
        *("env", "--default-signal=INT", sys.executable, "-m", "gateway_service", "run", "t"),
        *("--harbor-agent", "terminus-2", "--harbor-config", json.dumps(CONFIG)),
        cwd=tmp_path,
        env=cli.env,
        start_new_session=True,
    )
    await docker.until(f"began-{step}")

    os.killpg(process.pid, signal.SIGINT)
    docker.release()

    assert (await process.wait(), docker.containers) == (130, [])


class Impatient(Terminus2):
    async def run(self, instruction, environment, context):
        await self._llm.call("«true»")
        await environment.exec("sleep 600", timeout_sec=1)


async def test_a_command_that_outlasts_the_agents_own_limit_is_graded(client, docker, tmp_path):
    runner = HarborRunner(Impatient, config=CONFIG, trials_dir=tmp_path / "trials")

    episode = await client.run_episode(write_task(tmp_path / "t", config=IMAGE), runner)

    assert (episode.stop_reason, episode.reward_score) == ("done", 0.25)
    assert "Command timed out" in episode.metadata["agent_output"]
