"""`rollout-gateway run FOLDER --harbor-agent NAME`"""

import asyncio
import json
import signal

import pytest

from client_sdk import Batch
from tests.full.harbor.tasks import SOLVE, giving, stand_in, write_task
from tests.sdk.conftest import CommandLine


@pytest.fixture
def cli(gateway, tmp_path, pytestconfig):
    cli = CommandLine(tmp_path, gateway.url)
    cli.env["PYTHONPATH"] = str(pytestconfig.rootpath)
    return cli


@pytest.fixture
def flags(config_for, tmp_path):
    def flags(agent, sandbox="tests.full.harbor.sandbox:Sandbox"):
        config = config_for(agent) | {"trials_dir": str(tmp_path / "trials")}
        return ["--harbor-agent", agent, "--harbor-env", sandbox, "--harbor-config", json.dumps(config)]

    return flags


async def test_a_folder_is_run_and_then_resumed_from_elsewhere(cli, flags, tmp_path):
    write_task(tmp_path / "set" / "a", verifier=giving({"reward": 0.5, "style": 2}))
    write_task(tmp_path / "set" / "b", verifier="exit 1")
    out = tmp_path / "out.jsonl"
    (tmp_path / "mine.py").write_text(
        "from tests.full.harbor.sandbox import Sandbox\nclass Mine(Sandbox): pass"
    )
    chosen = flags("terminus-2", f"{tmp_path}/mine.py:Mine")

    status, output = await cli("run", "set", "-o", out, *chosen)

    assert status == 0, output
    first, failed = Batch.load(out).episodes
    assert (first.reward_score, first.reward_metrics) == (0.5, {"style": 2})
    assert failed.stop_reason == "infrastructure"

    (tmp_path / "set/b/tests/test.sh").write_text("echo 1 > /logs/verifier/reward.txt")
    cli.folder = tmp_path / "set" / "a"
    status, output = await cli("run", "..", "-o", out, *chosen)

    assert status == 0, output
    kept, mended = Batch.load(out).episodes
    assert (kept.session_id, mended.reward_score) == (first.session_id, 1)


async def test_ctrl_c_leaves_no_sandbox(cli, flags, tmp_path, sandboxes):
    write_task(tmp_path / "t", programs={"claude": stand_in(f"{SOLVE}; sleep 600")})
    (tmp_path / "tasks.jsonl").write_text('{"task": "t"}\n')
    process = cli.start("run", "tasks.jsonl", "-n", 2, *flags("claude-code"))
    while len(list(sandboxes.glob("*/app/answer"))) < 2 and process.poll() is None:
        await asyncio.sleep(0.1)

    process.send_signal(signal.SIGINT)
    status, output = await cli.ended(process)

    assert (status, list(sandboxes.iterdir())) == (130, []), output
    assert "Traceback" not in output


async def test_a_gateway_that_docker_cannot_reach_is_one_line(cli, tmp_path):
    write_task(tmp_path / "t")

    status, output = await cli("run", "t", "-n", 8, "--harbor-agent", "mini-swe-agent")

    (line,) = [line for line in output.splitlines() if not line.startswith("Episodes")]
    assert status == 1
    assert "127.0.0.1 is not this machine" in line
    assert "--public-url" in line
