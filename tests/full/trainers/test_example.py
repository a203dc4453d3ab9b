import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from client_sdk import Batch
from examples.train_dialogue.audit import require_only_the_assistant, sampled_by
from examples.train_grpo.task import HELD_OUT, TRAIN, is_right


def test_two_steps_of_the_training_example(tmp_path):
    flags = ["--steps=2", "--held-out=4", "--min-gain=-1", f"--out={tmp_path}"]
    subprocess.run(
        [sys.executable, "-m", "examples.train_grpo", *flags], cwd=Path(__file__).parents[3], check=True
    )
    steps = json.loads((tmp_path / "report.json").read_text())["steps"]
    assert [(step["step"], step["gap"] < 1e-3) for step in steps] == [(1, True), (2, True)]
    assert Batch.load(tmp_path / "after.jsonl").groups[0].weight_versions == ["2"]
    assert len(ElementTree.parse(tmp_path / "curve.svg").findall("{*}circle")) == 2


def test_two_steps_of_the_dialogue_example(tmp_path):
    flags = ["--steps=2", "--held-out=4", "--min-gain=-1", f"--out={tmp_path}"]
    subprocess.run(
        [sys.executable, "-m", "examples.train_dialogue", *flags], cwd=Path(__file__).parents[3], check=True
    )
    first, second = json.loads((tmp_path / "report.json").read_text())["steps"]
    assert first["gap"] < 1e-3
    assert first["trained_tokens"] > 0 and first["frozen_tokens"] > 0
    assert (first["buffer/staleness/max"], second["buffer/staleness/max"]) == (0, 1)
    batch = Batch.load(tmp_path / "after.jsonl")
    assert batch.groups[0].weight_versions == ["2"]
    assert [turn.reward in (0, 0.5) for turn in batch.episodes[0].main.turns] == [True, True]

    own = sampled_by("assistant", batch)
    assert require_only_the_assistant(own, batch) > 0
    with pytest.raises(SystemExit, match="1 of the frozen user's tokens"):
        require_only_the_assistant(own | {min(sampled_by("user", batch))}, batch)
    with pytest.raises(SystemExit, match="the assistant did not sample"):
        require_only_the_assistant(own | {tuple(batch.episodes[0].main.prompt_ids)}, batch)


def test_held_out_tasks_share_no_answer_with_training():
    assert not set(" ".join(TRAIN).split()) & set(" ".join(HELD_OUT).split())


def test_repeating_the_question_earns_nothing():
    question = {"right": "Rose", "wrong": "James"}
    replies = ["rose.", "Rose took it from James", "James", "Roses", ""]
    assert [is_right(reply, question) for reply in replies] == [True, False, False, False, False]
