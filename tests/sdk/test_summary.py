import pytest

from client_sdk import Batch, Episode, GatewayClient
from tests.released.files import BATCH
from tests.sdk.agents import ask, solve, user


def episode(group, reward=None, reason="done", **fields):
    place = {"group_id": group, "sample_index": 0, "repeat_index": 0}
    return Episode(**place, status="ok", reward_score=reward, stop_reason=reason, **fields)


def test_pass_at_k_counts_own_failures_and_leaves_the_infrastructures_out():
    one_of_five = [episode("a", 1), episode("a", 0.9), episode("a", 5, reward_metrics={"acc": 0})]
    one_of_five += [episode("a", reason="context_overflow"), episode("a", reason="error")]
    one_of_two = [episode("b", 0, reward_metrics={"acc": 1}), episode("b", 0)]
    one_of_two += [episode("b", reason="infrastructure")] * 3
    figures = Batch(one_of_five + one_of_two).summary()
    assert {name: value for name, value in figures.items() if "@" in name} == pytest.approx(
        {"pass@1": (1 / 5 + 1 / 2) / 2, "pass@2": (2 / 5 + 1) / 2, "pass@4": 4 / 5, "pass@5": 1}
    )


def test_an_overflow_that_the_agent_went_past_is_counted():
    batch = Batch([episode("a", 1, incidents={"context_overflow": 3}), episode("a", 1)])
    assert (batch.summary()["stop/context_overflow"], batch.summary()["incidents/context_overflow"]) == (0, 1)


def test_where_the_time_went():
    figures = Batch([episode("a", model_seconds=n, other_seconds=2 * n) for n in range(101)]).summary()
    names = [f"{part}_seconds/{figure}" for part in ("model", "other") for figure in ("median", "p95")]
    assert [figures[name] for name in names] == [50, 95, 100, 190]


def test_a_released_batch_has_no_reasons_and_no_times():
    figures = Batch.load(BATCH).summary()
    assert (figures["episodes"], figures["stop/done"], figures["pass@1"]) == (4, 0, 0.25)
    assert "model_seconds/median" not in figures


async def test_malformed_calls_are_counted(start_gateway):
    async def runner(*, session):
        tools = [{"type": "function", "function": {"name": "ls", "parameters": {}}}]
        await ask(session, "policy", user("List"), tools=tools)
        return await solve(session=session, repeat_index=0)

    async with start_gateway() as gateway, GatewayClient(gateway.url) as client:
        gateway.say('<tool_call>\n{"name": "ls", "arguments": {oops\n</tool_call>')
        gateway.say("Hello")
        assert (await client.run_batch([{}], runner)).summary()["malformed_calls"] == 1
