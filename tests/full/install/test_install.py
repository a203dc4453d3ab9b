"""Each way to install, in a clean environment outside the checkout."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from client_sdk import Batch
from tests.gateway.agents import talk
from tools.support.gateway import connect, user
from tools.support.models import model_folder
from tools.support.processes import ServeProcess
from tools.support.scripted_engine import ScriptedEngine

ROOT = Path(__file__).parents[3]
UV = Path(sys.executable).with_name("uv")
SERVER_LIBRARIES = ["starlette", "hypercorn", "redis", "tokenizers"]
MODEL_LIBRARIES = ["torch", "transformers"]


class Environment:
    def __init__(self, folder, requirement):
        self.folder, self.bin = folder, folder / "venv" / "bin"
        self.run(UV, "venv", "--python", sys.executable, "venv")
        self.run(
            UV, "pip", "install", "--python", "venv", "--constraint", ROOT / "constraints.txt", requirement
        )

    def run(self, *command, status=0):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    def command(self, *arguments, status=0):
        return self.run(self.bin / "rollout-gateway", *arguments, status=status)

    def has_any(self, libraries):
        check = f"import importlib.util as u; print(any(map(u.find_spec, {libraries})))"
        return self.run(self.bin / "python", "-c", check).strip() == "True"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([UV, "build", "--quiet", "--wheel", "--out-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("source", ["wheel", "git", "clone"])
def test_the_plain_install_is_the_sdk_alone(source, wheel, tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
    plain = Environment(tmp_path, {"wheel": wheel, "git": f"git+{ROOT.as_uri()}", "clone": "./clone"}[source])
    assert not plain.has_any(SERVER_LIBRARIES + MODEL_LIBRARIES)
    assert "version" in plain.command("--version")
    for name in ("demo", "serve", "engine", "check", "run", "session", "show"):
        assert "Options" in plain.command(name, "--help")
    assert "rollout-gateway[server]" in plain.command("serve", status=1)
    assert "rollout-gateway[local]" in plain.command("demo", status=1)
    plain.run(plain.bin / "python", "-c", "import client_sdk, client_sdk.export")
    assert len(list(tmp_path.glob("venv/lib/*/site-packages/*/py.typed"))) >= 2
    plain.command("show", next((ROOT / "tests" / "sdk").rglob("*.jsonl")), "--html", "page.html")
    assert "<script" in (tmp_path / "page.html").read_text()


async def test_the_server_extra_serves_without_torch(wheel, tmp_path):
    server = Environment(tmp_path, f"{wheel}[server]")
    assert not server.has_any(MODEL_LIBRARIES)
    assert "rollout-gateway[local]" in server.command("serve", "--port", "0", status=1)
    async with ScriptedEngine(model=str(model_folder("smollm2"))) as engine:
        process = ServeProcess("--engine", engine.url)
        process.command[:3] = [server.bin / "rollout-gateway"]
        async with process, connect(process.url, engine, "smollm2") as gateway:
            session = await gateway.session()
            await talk(session, [user("Hi.")], "One.", "Two.")
            assert [row.num_turns for row in await session.rows()] == [2]
            assert (await gateway.request("GET", "/ui")).status == 200


def test_the_local_extra_runs_the_demo(wheel, tmp_path):
    local = Environment(tmp_path, f"{wheel}[local]")
    shown = local.command("demo")
    assert "trained ┃ " in shown
    assert float(re.search(r"Logprobs +within (\S+)", shown)[1]) < 1e-3
    batch = Batch.load(tmp_path / "out" / "demo.jsonl")
    assert [[row.num_turns for row in episode.trajectories] for episode in batch.episodes] == [[2]] * 16
    assert batch.summary()["groups/mixed"] > 0
