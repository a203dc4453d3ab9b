"""The gateway's own commands and recipes, with the real programs."""

import json

import pytest

from client_sdk import Batch
from tests.full.harnesses.harnesses import CLAUDE_CODE, CODEX, COMMAND, MINI, ROOT, TASK
from tests.full.harnesses.policy import (
    Policy,
    assert_logbook_has,
    assert_main_holds_the_answer,
    entries,
)
from tests.support.ledger import assert_exact_and_once


def saved_episode(gateway, workplace, outcome):
    assert outcome.status == 0, outcome.output
    [episode] = Batch.load(workplace.folder / "run.jsonl").episodes
    assert (episode.status, len(episode.trajectories)) == ("ok", 1)
    assert_exact_and_once(episode.trajectories, gateway.engine.log)
    assert_main_holds_the_answer(episode.trajectories)
    return episode


@pytest.mark.parametrize("harness", [CLAUDE_CODE, CODEX, MINI], ids=lambda harness: harness.name)
async def test_session_records_a_harness(gateway, workplace, harness):
    Policy(gateway, harness, entries(harness, 4))
    record = [COMMAND, "session", "--gateway", gateway.url, "-o", "run.jsonl", "--", *harness.command()]
    saved_episode(gateway, workplace, await workplace.run(record))
    assert_logbook_has(workplace, 4)


@pytest.mark.parametrize(
    ("harness", "recipe"), [(CLAUDE_CODE, "claude_code"), (MINI, "mini_swe_agent")], ids=["claude", "mini"]
)
async def test_a_recipe_runs_and_grades_its_harness(gateway, workplace, harness, recipe):
    Policy(gateway, harness, entries(harness, 4))
    task = {"raw_prompt": TASK, "checks": [["grep", "-q", "entry 3", "logbook.txt"]]}
    (workplace.folder / "tasks.jsonl").write_text(json.dumps(task))
    runner = f"{ROOT}/examples/{recipe}.py:solve"
    run = [COMMAND, "run", "tasks.jsonl", runner, "-n", "1", "--gateway", gateway.url, "-o", "run.jsonl"]
    episode = saved_episode(gateway, workplace, await workplace.run(run))
    assert (episode.reward_score, episode.result.finished) == (1.0, True)
