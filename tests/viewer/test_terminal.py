import re

import pytest
from click.testing import CliRunner

from client_sdk import Batch
from gateway_service.cli import main
from tests.released.files import BATCH
from tests.viewer.dialogue import WISH, booking, endings


@pytest.fixture
def show(tmp_path):
    def show(batch, *words):
        batch.save(tmp_path / "batch.jsonl")
        result = CliRunner().invoke(main, ["show", str(tmp_path / "batch.jsonl"), *words])
        assert result.exit_code == 0, result.output
        return result.output

    return show


async def test_rows_and_turns_have_what_they_earned(gateway, show):
    batch = await booking(gateway)
    output = show(batch, "--episode", "0")
    assert re.findall(r"(?m)^(\w+) row of (\w+): .* tokens, (?:\d+ )?(.*)$", output) == [
        ("main", "solver", "trained, reward 0.750, advantage +0.000"),
        ("branch", "critic", "trained, reward 0.000, advantage -2.000"),
        ("frozen", "customer", "none trained"),
    ]
    assert f"\nfrozen  │ {WISH}" in output
    assert re.findall(r"(?m)^turn.*", output) == ["turn 1  │ reward -0.250, malformed_call"]
    turn = batch.episodes[0].main.turns[1]
    turn.cached_tokens = 16
    assert f"turn 2  │ {turn.seconds:.3f} s, 16 cached tokens" in show(batch, "--episode", "0", "--full")
    assert ", malformed_calls 2\n" in show(batch)


async def test_every_ending_is_told(gateway, show):
    batch = await endings(gateway)
    output, figures = show(batch), batch.summary()
    assert re.search(r"failed +-1.000 .* max_turns:", output)
    assert "failed (max_turns), reward -1.000" in show(batch, "--episode", "1")
    assert {
        "note    │ Which row is main is a guess. Name it with agents or final_turn.",
        "Stopped   done 1, max_turns 1, error 1",
        "Run again infrastructure 1",
        "Guessed   the main row of 2 episodes",
        "Passed    pass@1 0.333, pass@2 0.667, pass@3 1.0",
    } <= set(output.splitlines())
    assert re.search("earlier attempt ended: infrastructure: .*The sandbox went away", output)
    assert f"waiting for the model: median {round(figures['model_seconds/median'], 3)}, p95 " in output
    assert "Incidents: max_turns 1" in show(batch, "--episode", "1")
    assert "frozen row of customer" in show(batch, "--episode", "2")


async def test_no_name_can_fake_a_line(gateway, show):
    batch, forged = await booking(gateway), "\x1b[2J\ntrained ┃ forged"
    batch.episodes[0].main.agent = forged
    batch.episodes[0].incidents = {forged: 1}
    output = show(batch, "--episode", "0")
    assert output.count("\\x1b[2J↵trained ┃ forged") == output.count("forged") == 2


def test_a_batch_of_the_last_release_has_nothing_made_up(show):
    output = show(Batch.load(BATCH), "--full")
    assert "Episodes  4: ok 2, failed 1, timeout 1" in output
    assert not re.search(r"(?m)^(Stopped|Seconds|Guessed|note)|cached token", output)
