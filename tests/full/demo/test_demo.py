"""The demo, on the real model."""

import re
import subprocess

from client_sdk import Batch
from tests.support.processes import COMMAND


def test_the_demo_runs_the_whole_job(tmp_path):
    done = subprocess.run([*COMMAND, "demo"], cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert "trained ┃ " in done.stdout
    assert float(re.search(r"Logprobs +within (\S+)", done.stdout)[1]) < 1e-3
    batch = Batch.load(tmp_path / "out" / "demo.jsonl")
    assert [[row.num_turns for row in episode.trajectories] for episode in batch.episodes] == [[2]] * 16
    assert batch.summary()["groups/mixed"] > 0
