"""Where an episode's time went, as `show` prints it."""

import re

import pytest

from client_sdk import Batch, TaskResult
from tests.viewer.batches import VOCABULARY, timed_episodes
from tests.viewer.dialogue import AGENTS, record, use_a_slow_tool

CLOCKS = "The clocks that timed these turns disagree, so the gaps and overlaps are not exact."


@pytest.fixture(scope="module")
def episodes():
    return timed_episodes()


@pytest.fixture
def timeline(show, episodes, monkeypatch):
    monkeypatch.setenv("COLUMNS", "63")

    def timeline(name, *words):
        output = show(Batch([episodes[name]], VOCABULARY), "--episode", "0", *words)
        return re.findall(r"(?m)^time    │ (.*)", output)

    return timeline


def test_shared_and_overlapping_turns_count_once(timeline):
    assert timeline("overlap") == [
        "model 10.000 s (40%), other 15.000 s",
        "row 0    ████░░░░░░░░░░░░░░░░░░░░██░░░░░░████████",
        "row 1 +1           ██                      ██████████",
        "         0                                   22.000 s",
        "█ model (▁ briefly)  ░ after a tool call  · after no call",
        "slowest turn: 5.000 s, turn 2 of row 1",
        "longest wait: 10.000 s, after turn 1 of row 0, which called bash",
        "between turns (tools and the agent's own work): 12.000 s",
        "  9.000 s after calls of bash",
        "  3.000 s after calls of bash + search",
        "before the first turn and after the last (set-up, grading): 3.000 s",
    ]


@pytest.mark.parametrize(
    ("name", "totals", "caveat"),
    [
        ("not kept", "model 10.000 s (40%), other 15.000 s", "Not drawn: 3.000 s of model time, in turns"),
        ("clock behind", "model 3.000 s (60%), other 2.000 s", CLOCKS),
        ("clock ahead", "model 2.000 s (67%), other 1.000 s", CLOCKS),
        ("half timed", "model 2.000 s (40%), between turns 3.000 s", "Not drawn: 1 turn with no recorded"),
    ],
)
def test_gaps_that_are_not_known_are_not_blamed_on_tools(timeline, name, totals, caveat):
    first, *middle, last = timeline(name, "--full")
    assert timeline(name)[0] == first
    assert first == totals
    assert last.startswith(caveat)
    assert not any(line.startswith(("between turns", "longest wait")) for line in middle)


@pytest.mark.parametrize("name", ["timed out", "failed", "incident"])
def test_a_request_with_no_reply_is_not_blamed_on_tools_or_grading(timeline, name):
    lines, unanswered = timeline(name), "any request that never got its reply"
    assert f"between turns (including {unanswered}): 13.000 s" in lines
    assert lines[-2:] == [
        f"before the first turn and after the last (including {unanswered}): 10.000 s",
        f"Only recorded turns count as model time. The rest includes {unanswered}.",
    ]


def test_times_are_given_to_the_millisecond(show, episodes):
    output = show(Batch([episodes["brief"]], VOCABULARY), "--full")
    assert "slowest turn: 0.001 s" in output
    assert "turn 2  │ 0.000 s" in output
    assert not re.search(r"\de-", output)


def test_with_nothing_to_draw_there_is_no_chart(timeline):
    assert timeline("no length") == ["model 0.000 s, other 0.000 s"]
    assert timeline("no times") == ["Not drawn: 2 turns with no recorded time."]


def test_a_few_turns_with_no_tool_take_one_line(timeline):
    assert timeline("plain") == ["model 2.000 s (25%), other 6.000 s, of which 2.000 s between turns"]
    assert timeline("plain", "--full")[1].startswith("row 0 █")
    lines = timeline("no tools")
    assert lines[1].startswith("row 0 █")
    assert lines[-2] == "between turns (tools and the agent's own work): 3.000 s"


def test_many_turns_show_their_share_and_many_tools_are_summed(timeline):
    totals, lane, *rest = timeline("long")
    assert totals == "model 1000.000 s (25%), between turns 2997.000 s"
    assert lane == "row 0 " + "▂" * 47
    assert rest[-1] == "  1332.000 s after calls of other tools"


def test_rows_get_lanes_of_their_own_only_where_they_overlap(timeline):
    assert [line[:10] for line in timeline("in a row") if line.startswith("row")] == ["row 0 +299"]
    lanes = [line[:14].strip() for line in timeline("at once")[1:9]]
    assert lanes == [*(f"row {n}" for n in range(7)), "293 more lanes"]


async def test_a_real_episode_agrees_with_its_own_totals(gateway, show):
    async def play(agent, _):
        await use_a_slow_tool(agent)
        return TaskResult(reward=1.0)

    batch = await record(gateway, play, agents=AGENTS)
    output, [episode] = show(batch, "--episode", "0"), batch.episodes

    def seconds(pattern):
        return float(re.search(pattern.replace("#", r"([\d.]+) s"), output)[1])

    assert (seconds("model #"), seconds("other #")) == (episode.model_seconds, episode.other_seconds)
    assert seconds(r"work\): #") + seconds(r"grading\): #") == pytest.approx(episode.other_seconds, abs=0.005)
    assert seconds("# after calls of look") >= 0.05
    assert re.findall(r"(?m)^time +│ row \d \((\w+)\)", output) == ["solver", "customer"]
    assert "Not drawn" not in output
