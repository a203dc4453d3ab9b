"""A user's environment: outside the checkout, and with no constraints."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from client_sdk import Batch
from gateway_service.local_engine.scoring import largest_logprob_gap
from tests.engines.support import real_model
from tests.test_docs import code_of

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
SAVED_BATCH = ROOT / "tests" / "sdk" / "batch_v1.jsonl"
UV = Path(sys.executable).with_name("uv")
START_SECONDS = 600
_LEAKS = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "VIRTUAL_ENV", "PIP_CONSTRAINT", "UV_CONSTRAINT")
VARIABLES = {name: value for name, value in os.environ.items() if name not in _LEAKS}
# Torch's threads crawl when they share their cores with other suites.
VARIABLES["OMP_NUM_THREADS"] = "1"


class Environment:
    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "venv" / "bin"
        self.run(UV, "venv", "--python", sys.executable, "venv")

    def install(self, *arguments):
        self.run(UV, "pip", "install", "--python", "venv", *arguments)

    def install_cpu_torch(self):
        """PyPI's torch brings gigabytes of CUDA. A later install keeps this one, if it is allowed."""
        if links := os.environ.get("PIP_FIND_LINKS", "").split():
            self.install("--no-deps", "--no-index", *(f"--find-links={link}" for link in links), "torch")
        else:
            self.install("--no-deps", "--torch-backend=cpu", "torch")

    def versions(self):
        listing = self.run(UV, "pip", "list", "--python", "venv", "--format=json").stdout
        return {package["name"]: package["version"] for package in json.loads(listing)}

    def run(self, *command, status=0):
        done = subprocess.run(command, cwd=self.folder, env=VARIABLES, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def shell(self, script, **variables):
        """As in a terminal where the environment is activated."""
        settings = [f"{name}={value}" for name, value in variables.items()]
        done = self.run("env", *settings, "sh", "-ec", f". venv/bin/activate\n{script}")
        return done.stdout + done.stderr

    def python(self, *arguments):
        return self.run(self.bin / "python", *arguments).stdout

    def command(self, *arguments, status=0):
        done = self.run(self.bin / "rollout-gateway", *arguments, status=status)
        return done.stdout + done.stderr

    @contextmanager
    def serving(self, *flags):
        """Gives the URL of `rollout-gateway serve FLAGS`."""
        command, log = [self.bin / "rollout-gateway", "serve", "--port=0", *flags], self.folder / "serve.log"
        with (
            log.open("wb") as output,
            subprocess.Popen(command, cwd=self.folder, env=VARIABLES, stdout=output, stderr=output) as serve,
        ):
            try:
                deadline = time.monotonic() + START_SECONDS
                while not (started := re.search(r'"url": ?"([^"]+)"', log.read_text())):
                    assert serve.poll() is None and time.monotonic() < deadline, log.read_text()
                    time.sleep(0.1)
                yield started[1]
            finally:
                serve.terminate()

    def assert_records_an_episode(self, gateway_url):
        self.python(HERE / "record_episode.py", gateway_url, "episode.jsonl")
        [episode] = _exact_episodes(self.folder / "episode.jsonl")
        assert [row.num_turns for row in episode.trajectories] == [2]
        assert "Name a colour." in self.command("show", "episode.jsonl", "--episode", "0")

    def assert_writes_and_reads_parquet(self):
        for kind in ("messages", "arrays"):
            for suffix in ("jsonl", "parquet"):
                self.command("export", SAVED_BATCH, "--to", kind, "-o", f"{kind}.{suffix}")
        read = "import client_sdk, json, sys; print(json.dumps(client_sdk.load_tasks(sys.argv[1])))"
        for kind, column in (("messages", "messages"), ("arrays", "input_ids")):
            parquet, lines = (
                json.loads(self.python("-c", read, f"{kind}.{end}")) for end in ("parquet", "jsonl")
            )
            assert [row[column] for row in parquet] == [row[column] for row in lines] != []

    def assert_runs_the_readme(self, gateway_url):
        example = code_of(ROOT / "README.md")
        assert "http://127.0.0.1:8000" in example
        self.python("-c", example.replace("http://127.0.0.1:8000", gateway_url))
        episodes = _exact_episodes(self.folder / "batch.jsonl")
        assert [[row.num_turns for row in episode.trajectories] for episode in episodes] == [[1]] * 4


def build_wheel(folder):
    subprocess.run([UV, "build", "--quiet", "--wheel", "--out-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def _exact_episodes(path):
    """The logprobs show that the model itself sampled these ids, after this very context."""
    episodes = Batch.load(path).episodes
    assert [episode.error for episode in episodes if episode.status != "ok"] == []
    rows = [row for episode in episodes for row in episode.trajectories]
    assert largest_logprob_gap(real_model(), rows) < 1e-3
    return episodes
