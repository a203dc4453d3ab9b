import random
import re

import pytest
from click.testing import CliRunner
from rich.cells import cell_len

from client_sdk import Batch
from client_sdk.records import VersionSpan, Vocabulary
from gateway_service.cli import main
from tests.released.files import BATCH
from tests.viewer.batches import VOCABULARY, batch_of_bytes, batch_with, episode, long_row, timed_row
from tests.viewer.dialogue import ANSWER, WISH, booking, endings, masked


async def test_rows_and_turns_have_what_they_earned(gateway, show):
    batch = await booking(gateway)
    output = show(batch, "--episode", "0")
    assert re.findall(r"(?m)^(\w+) row of (\w+): .* tokens, (?:\d+ )?(.*)$", output) == [
        ("main", "solver", "trained, reward 0.750, advantage 0.000"),
        ("branch", "critic", "trained, reward 0.000, advantage -2.000"),
        ("frozen", "customer", "none trained"),
    ]
    assert f"\nfrozen  │ {WISH}" in output
    assert re.findall(r"(?m)^turn.*", output) == ["turn 1  │ reward -0.250, malformed_call"]
    assert "This agent is frozen: its replies are recorded, and never trained." in output
    assert "Before its turn rewards were added, the reward was 1.000." in output
    turn = batch.episodes[0].main.turns[1]
    turn.cached_tokens, turn.seconds = 16, 0.3125
    turn.weight_versions = [VersionSpan("step-1", 0, 1), VersionSpan("step-2", 1, 2)]
    facts = "turn 2  │ 0.313 s, 16 cached tokens, weights step-1 then step-2"
    assert facts in show(batch, "--episode", "0", "--full")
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
    assert f"(session {batch.episodes[0].earlier_attempts[0].session_id})" in output
    limited = show(batch, "--episode", "1")
    assert "Incidents: max_turns 1 (requests that failed" in limited
    assert "stop    │ It asked for more turns than max_turns allows." in limited
    assert "frozen row of customer" in show(batch, "--episode", "2")


async def test_a_masked_reply_is_called_sampled_and_the_heading_says_why(gateway, show):
    batch = await masked(gateway)
    unpaid, unfinished = (show(batch, "--episode", number) for number in "01")
    assert f"\ntrained ┃ {ANSWER}" in unpaid
    assert re.search("(?s)none trained, since its agent has no reward\n.*\nsampled │ Fine", unpaid)
    assert unfinished.count("none trained, since the episode is unfinished") == 2
    assert re.findall("(?m)^sampled │ (.*)<", unfinished) == [ANSWER, "Fine."]


async def test_no_name_can_fake_a_line(gateway, show):
    batch, forged = await booking(gateway), "\x1b[2J\ntrained ┃ forged"
    batch.episodes[0].main.agent = forged
    batch.episodes[0].main.messages[-3]["tool_calls"] = [{"function": {"name": forged}}]
    batch.episodes[0].incidents = {forged: 1}
    output = show(batch, "--episode", "0")
    assert output.count("\\x1b[2J↵trained ┃ forged") == output.count("forged")
    assert set(re.findall(r"(?m)^(\w+) .*forged", output)) == {"main", "note", "time"}


def test_a_metric_keeps_its_whole_name_on_one_line(show):
    batch = batch_with(long_row(1, 1, 1))
    batch.episodes[0].reward_metrics = {"e2e/pass": 0.0, "unit/pass": 1.0, "x\ntrained ┃": 2.0}
    assert "\nMetrics   e2e/pass 0.0, unit/pass 1.0, x↵trained ┃ 2.0\n" in show(batch)


@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_character_that_is_split_over_tokens_is_whole(show, size):
    text = "Café 世界 🦩 \ufffd end".encode()
    output = show(batch_of_bytes([text[at : at + size] for at in range(0, len(text), size)]))
    assert f"\ntrained ┃ {text.decode()}\n" in output


def test_escapes_that_the_model_wrote_and_bytes_of_no_character_stay(show):
    tokens = [rb"\xde", rb"\xad", b" ", b"\xe4", b"\xe4\xb8", b"\x96", b"\xed\xa0", b"\x80", b"\xe4\xb8"]
    assert r"trained ┃ \xde\xad \xe4世\xed\xa0\x80\xe4\xb8" in show(batch_of_bytes(tokens))


def test_a_character_is_not_joined_across_the_mask_and_cannot_drive_the_terminal(show):
    batch = batch_of_bytes([b"\xe2\x80", b"\xae", b"\xe4\xb8", b"\x96"])
    batch.episodes[0].main.response_mask[-1] = 0
    assert "trained ┃ \\u202e\\xe4\\xb8\ncontext │ \\x96\n" in show(batch)


def test_a_batch_of_the_last_release_has_nothing_made_up(show):
    output = show(Batch.load(BATCH), "--full")
    assert "Episodes  4: ok 2, failed 1, timeout 1" in output
    assert not re.search(r"(?m)^(Stopped|Seconds|Guessed|note)|cached token", output)


@pytest.mark.parametrize("fields", [{"stray_placeholder": True}, {"agent": "unpaid"}])
def test_a_row_that_exports_leave_out_is_not_called_trained(show, fields):
    output = show(batch_with(timed_row("main", (0, 1), **fields)), "--episode", "0")
    assert "trained" not in output.replace("none trained", "")
    assert "\nsampled │ " in output


def test_hundreds_of_rows_are_cut_short_and_each_can_be_asked_for(show):
    rows = [timed_row(f"r{n}-", (n, 1)) for n in range(300)]
    rows[0] = long_row(300, 2, 2)
    rows[-1].kind, rows[-1].agent = "frozen", "customer"
    batch = Batch([episode(*rows, reward_score=1.0)], VOCABULARY)

    def printed(*words):
        output = show(batch, "--episode", "0", *words)
        return [int(row) for row in re.findall(r": row (\d+), .*\n(?:\w.* │ )", output)], output

    shown, output = printed()
    assert shown == [0, 1, 2, 3, 299]
    assert "295 more rows. --row N prints one, and --full prints all.\nbranch row: row 4, " in output
    assert output.endswith("... and 285 more, with 1140 tokens\n")
    assert len(output.splitlines()) < 80
    assert "\n... 294 more turns. --row 0 prints them ...\ncontext" in output
    assert printed("--row", "0")[1].count("\ntrained") >= 300
    assert printed("--row", "150")[0] == [150]
    assert printed("--full")[0] == list(range(300))


@pytest.mark.parametrize(
    ("words", "problem"), [("--row 0", "with --episode"), ("--episode 0 --row 9", "the last row is")]
)
def test_a_row_that_is_not_there_is_refused(words, problem):
    result = CliRunner().invoke(main, ["show", str(BATCH), *words.split()])
    assert result.exit_code == 2
    assert problem in result.output


def test_wrapping_loses_no_text_and_no_line_is_too_wide(show, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    draw, row = random.Random(0), long_row(1, 1, 500)
    pieces = {
        token: "".join(draw.choices("ab 世\n", [9, 9, 3, 3, 1], k=token**2 // 3)) for token in range(12)
    }
    output = show(Batch([episode(row)], Vocabulary(pieces)), "--episode", "0")
    lines = re.findall(r"(?m)^trained ┃ (.*)", output)
    assert "".join(lines) == "".join(pieces[token] for token in row.response_ids).replace("\n", "↵")
    assert max(map(cell_len, lines)) == 20
    assert not any("↵" in line[:-1] for line in lines)
