import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from client_sdk import Batch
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


def test_held_out_tasks_share_no_answer_with_training():
    assert not set(" ".join(TRAIN).split()) & set(" ".join(HELD_OUT).split())


def test_repeating_the_question_earns_nothing():
    question = {"right": "Rose", "wrong": "James"}
    replies = ["rose.", "Rose took it from James", "James", "Roses", ""]
    assert [is_right(reply, question) for reply in replies] == [True, False, False, False, False]
