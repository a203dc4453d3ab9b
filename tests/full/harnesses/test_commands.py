"""The gateway's own commands and examples, with the real programs."""

import json

import pytest

from client_sdk import Batch
from tests.full.harnesses.harnesses import CLAUDE_CODE, CODEX, MINI, ROOT, TASK
from tests.full.harnesses.policy import (
    ANSWER,
    Policy,
    assert_logbook_has,
    assert_main_holds_the_answer,
    entries,
)
from tests.support.ledger import assert_exact_and_once

GRADER = """
def grade(workdir, outcome):
    from client_sdk import TaskResult
    return TaskResult(reward=1, extra_info={"log": (workdir / "log.txt").read_text(), "said": outcome.stdout})
"""


async def saved_episodes(gateway, workplace, command, *words):
    outcome = await workplace.run(command, "--gateway", gateway.url, "-o", "run.jsonl", *words)
    assert outcome.returncode == 0, outcome
    episodes = Batch.load(workplace.folder / "run.jsonl").episodes
    for episode in episodes:
        assert (episode.status, len(episode.trajectories)) == ("ok", 1)
        assert_main_holds_the_answer(episode.trajectories)
    assert_exact_and_once([episode.main for episode in episodes], gateway.engine.log)
    assert list(workplace.home.iterdir()) == []
    return episodes


@pytest.mark.parametrize(
    ("harness", "words"),
    [(CLAUDE_CODE, ["-p", TASK]), (CODEX, ["exec", TASK]), (MINI, ["-t", TASK, "--exit-immediately"])],
    ids=["claude-code", "codex", "mini-swe-agent"],
)
async def test_session_records_a_harness_in_your_folder(gateway, workplace, harness, words):
    Policy(gateway, harness, entries(harness, 4))
    assert (
        len(await saved_episodes(gateway, workplace, "session", "--harness", harness.name, "--", *words)) == 1
    )
    assert_logbook_has(workplace, 4)


async def test_run_gives_each_episode_a_folder_of_its_own(gateway, workplace):
    def step(prompt):
        return ANSWER if "<tool_response>" in prompt else CODEX.shell("echo entry >> log.txt")

    Policy(gateway, CODEX, [step] * 6)
    (workplace.folder / "tasks.jsonl").write_text(json.dumps({"raw_prompt": TASK}))
    (workplace.folder / "grade.py").write_text(GRADER)
    words = ["tasks.jsonl", "--harness", "codex", "-n", "3", "--grader", "grade.py:grade"]
    episodes = await saved_episodes(gateway, workplace, "run", *words)
    expected = {"log": "entry\n", "said": f"{ANSWER}\n"}
    assert [episode.result.extra_info for episode in episodes] == [expected] * 3


@pytest.mark.parametrize(
    ("harness", "example"), [(CLAUDE_CODE, "claude_code"), (MINI, "mini_swe_agent")], ids=["claude", "mini"]
)
async def test_an_example_runs_and_grades_its_harness(gateway, workplace, harness, example):
    Policy(gateway, harness, [harness.shell("sed -i 's/ + 1//' stats.py")])
    task = (ROOT / "examples/coding_tasks.jsonl").read_text().splitlines()[0]
    (workplace.folder / "tasks.jsonl").write_text(task)
    [episode] = await saved_episodes(
        gateway, workplace, "run", "tasks.jsonl", f"{ROOT}/examples/{example}.py:solve"
    )
    assert (episode.metadata["subgoals"], episode.finished) == ([True, False], True)
    assert 0 < episode.reward_score < 1
