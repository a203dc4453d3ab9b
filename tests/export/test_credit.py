"""Each reward reaches the tokens that earned it, and is measured against the right baseline."""

import random
from argparse import Namespace
from collections import defaultdict
from functools import partial
from statistics import mean
from types import SimpleNamespace

import pytest
from msgspec import structs

from client_sdk import GatewayClient, TaskResult
from client_sdk.export import to_arrays, to_skyrl, to_slime, to_trl, to_verl_queue
from client_sdk.export.slime_hook import post_process_rewards
from client_sdk.records import Sampling, TurnSpan
from tests.export.sharing import assert_shares_nothing
from tests.export.support import AGENTS, batch_of, debate, debate_batch, debated, episode, row, spoken

queue = partial(to_verl_queue, global_steps=3)
arrays = partial(to_arrays, pad_token_id=0)
steps = partial(to_skyrl, step_wise=True)


def with_turns(mask, *spans, kind="main"):
    """A span is a turn's id, start, end and reward."""
    turns = [
        TurnSpan(name, None, *ends, "stop", [], Sampling(), reward=reward) for name, *ends, reward in spans
    ]
    return structs.replace(row(response=range(3, 3 + len(mask)), mask=mask, kind=kind), turns=turns)


def token_rewards(batch, **limits):
    """Of each row's response, on which all exports must agree."""
    found = to_skyrl(batch, step_wise=True, **limits)["rewards"]
    assert [fields["rm_scores"].tolist() for fields in queue(batch, **limits).fields] == found
    padded = arrays(batch, **limits)["token_rewards"].tolist()
    assert padded == [[0, 0, *rewards] + [0] * (len(padded[0]) - 2 - len(rewards)) for rewards in found]
    return found


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        (8, [0, 0.25, 0, 0, 0, -0.5, 0, 2.25]),
        (7, [0, 0.25, 0, 0, 0, 1.75, 0]),
        (6, [0, 0.25, 0, 0, 0, 1.75]),
        (5, [0, 0.25, 0, 0, 1.75]),
        (3, [0, 2, 0]),
        (1, [2]),
    ],
)
def test_a_turns_reward_lies_on_its_last_token_and_the_rest_on_the_last_that_was_sampled(length, expected):
    main = with_turns([1, 1, 0, 0, 1, 1, 0, 1], ("a", 0, 2, 0.25), ("b", 4, 6, -0.5), ("c", 7, 8, 1.0))
    batch = batch_of(episode(2.0, main))
    assert token_rewards(batch, max_response_length=length, overlong="truncate") == [expected]


def test_rows_that_share_a_turn_each_sum_to_the_reward():
    main = with_turns([1, 1, 0, 1], ("a", 0, 2, 0.25), ("b", 3, 4, None))
    branch = with_turns([0, 0, 0, 1, 1], ("a", 0, 2, 0.25), ("c", 3, 5, 0.5), kind="branch")
    assert token_rewards(batch_of(episode(1.0, main, branch))) == [[0, 0.25, 0, 0, 0.75], [0, 0.25, 0, 0.75]]


def test_a_turn_whose_only_token_was_dropped_gives_its_reward_to_no_context_token():
    main = with_turns(
        [0, 1, 0, 0, 1], ("a", 0, 0, 0.5), ("b", 1, 2, 0.25), ("c", 3, 3, 2.0), ("d", 4, 5, None)
    )
    assert token_rewards(batch_of(episode(4.0, main))) == [[0, 0.25, 0, 0, 3.75]]


def test_skyrl_gets_the_same_kind_of_reward_from_every_call_if_asked():
    assert to_skyrl([episode(1.0)], token_rewards=True)["rewards"] == [[0, 0, 1]]
    turned = episode(1.0, with_turns([1, 1], ("a", 0, 1, 0.25), ("b", 1, 2, None)))
    assert to_skyrl([turned, episode(None)])["rewards"] == [[0.25, 0.75], [1]]
    assert to_skyrl([turned], token_rewards=False)["rewards"] == [1]


def test_turn_advantages_reach_arrays_and_the_other_exports_say_that_they_do_not(caplog):
    batch = batch_of(episode(1.0, with_turns([1, 1, 0, 1], ("a", 0, 2, None), ("b", 3, 4, None))))
    batch.groups[0].assign_advantages(of_group=lambda _: [[2.0, -1.0]])
    assert arrays(batch)["token_advantages"].tolist() == [[0, 0, 2, 2, 0, -1]]
    assert not caplog.text
    for export in (to_trl, to_slime, to_skyrl, queue):
        export(batch)
    assert caplog.text.count("Only to_arrays carries them") == 4


def test_a_reward_that_is_changed_on_the_episode_is_the_one_exported():
    changed = episode(1.0, structs.replace(row(), reward_score=1.0))
    batch = batch_of(changed, episode(0.0))
    changed.reward_score, changed.advantage = 3.0, 7.0
    assert (arrays(batch)["rewards"].tolist(), arrays(batch)["advantages"].tolist()) == ([3, 0], [7, -0.5])


def test_no_export_holds_a_frozen_row():
    batch = batch_of(debated(1.0, 2.0), episode(-1.0, spoken("judge", 33, None, "frozen", mask=[0, 0])))
    for ids in (
        arrays(batch)["input_ids"].tolist(),
        [fields["responses"].tolist() for fields in queue(batch).fields],
        [sample["tokens"] for sample in to_slime(batch)],
        steps(batch)["response_ids"],
        to_trl(batch)["completion_ids"],
    ):
        assert {token for found in ids for token in found} & {11, 33} == {11}


def test_an_agent_with_no_reward_is_not_given_anothers(caplog):
    batch = batch_of(episode(1.0, spoken("solver", 11, 1.0, "main"), spoken("critic", 22, None)))
    assert arrays(batch)["input_ids"].tolist() == [[1, 2, 11, 11]]
    assert "leaves out 2 sampled tokens" in caplog.text


def test_an_answer_with_no_reward_does_not_bring_another_agents_into_the_baseline():
    rows = spoken("solver", 11, None, "main"), spoken("critic", 22, 9.0)
    odd = episode(9.0, *rows, result=TaskResult(agent_rewards={"critic": 9.0}))
    assert to_trl([odd])["episode_reward"] == [None]
    assert to_skyrl([*debate_batch().episodes[:2], odd])["rewards"] == [1, 0, 0.5]


def test_arrays_tell_agents_apart():
    found = arrays(debate_batch())
    assert (found["rewards"].tolist(), found["advantages"].tolist()) == ([10, 1, 14, 0], [-2, 0.5, 2, -0.5])
    assert found["agent_index"].tolist() == [0, 1, 0, 1]
    assert arrays(debate_batch(), agents=["solver", "judge", "critic"])["agent_index"].tolist() == [
        2,
        0,
        2,
        0,
    ]
    with pytest.raises(ValueError, match="'critic', which is not in agents"):
        arrays(debate_batch(), agents=["solver"])


def test_exports_of_one_row_take_the_main_agents_reward_and_say_why_it_ended():
    trl, sky = to_trl(debate_batch()), to_skyrl(debate_batch())
    assert (trl["episode_reward"], sky["rewards"]) == ([1, 0, None], [1, 0, 0.5])
    assert (trl["episode_agent"][0], trl["episode_stop_reason"][0]) == ("solver", "done")
    assert sky["env_metrics"][0] == {"episode_agent": "solver", "episode_stop_reason": "done"}


def test_a_trainer_with_one_baseline_refuses_two():
    for export in (to_trl, to_skyrl):
        with pytest.raises(ValueError, match=r"'critic' has rewards of its own.*final_turn"):
            export([debated(1.0, 2.0), debated(1.0, 2.0, main="critic")])
    with pytest.raises(ValueError, match='select="main"'):
        steps(debate_batch(), trajectory_ids=[SimpleNamespace(instance_id="a")] * 3)


def test_agents_that_share_the_episodes_reward_share_its_baseline():
    batch = [
        episode(value, spoken("solver", 11, value, "main"), spoken("critic", 22, value)) for value in (1, 0)
    ]
    assert queue(batch).keys == ["g_0_0", "g_0_1", "g_1_0", "g_1_1"]
    assert steps(batch, trajectory_ids=[SimpleNamespace(instance_id="a")] * 2)["rewards"] == [1, 1, 0, 0]


@pytest.mark.parametrize("export", [arrays, queue, steps, to_slime, to_trl])
def test_agents_rows_share_nothing(export):
    batch = debate_batch()
    assert_shares_nothing(export(batch), batch)


def random_debate(rng, tokens):
    """Agents may be silent, and may share the episode's reward. Each row has a token of its own."""
    reward = rng.choice([0.0, 1.0, 3.0, None])
    own = {name: float(rng.randrange(9)) for name in ("solver", "a_critic") if rng.random() < 0.7}
    speakers = rng.choices(["solver", "a_critic", "helper"], k=rng.randint(1, 4))
    rows = [
        spoken(name, next(tokens), None if reward is None else own.get(name, reward)) for name in speakers
    ]
    rows[0].kind = "main"
    return episode(reward, *rows, group=rng.choice("ab"), result=TaskResult(agent_rewards=own))


def centered(rows):
    """As verl and SkyRL do it. A row is its baseline, its owner, its reward, its first token and its mask."""
    last = {owner: (baseline, reward) for baseline, owner, reward, *_ in rows}
    at = defaultdict(list)
    for baseline, reward in last.values():
        at[baseline].append(reward)
    means = {baseline: mean(found) if len(found) > 1 else 0 for baseline, found in at.items()}
    return {
        token: (last[owner][1] - means[last[owner][0]]) * mask for _, owner, _, token, mask in rows if token
    }


@pytest.mark.parametrize("seed", range(40))
def test_each_trainer_comes_to_the_sdks_advantages(seed):
    rng, tokens = random.Random(seed), iter(range(100, 999))
    batch = batch_of(*(random_debate(rng, tokens) for _ in range(10)))
    rows = [row for one in batch.episodes if one.scored for row in one.trajectories]
    # A group of one has no baseline in any trainer.
    batch.episodes += [episode(None, group=group) for group in "ab"]
    expected = pytest.approx({row.response_ids[0]: row.advantage for row in rows})

    records = queue(batch)
    verl = [
        (
            f["uid"],
            key.rpartition("_")[0],
            f["rm_scores"].sum().item(),
            f["responses"][0].item(),
            f["loss_mask"][0].item(),
        )
        for key, f in zip(records.keys, records.fields, strict=True)
    ]
    assert centered(verl) == expected

    sky = steps(batch)
    columns = zip(
        *(sky[name] for name in ("trajectory_ids", "rewards", "response_ids", "loss_masks")), strict=True
    )
    owners = [sum(sky["is_last_step"][:index]) for index in range(len(sky["rewards"]))]
    skyrl = [
        (name.instance_id, owner, reward, ids[0], mask[0])
        for owner, (name, reward, ids, mask) in zip(owners, columns, strict=True)
    ]
    assert centered(skyrl) == expected

    samples = [SimpleNamespace(**s | {"status": SimpleNamespace(value=s["status"])}) for s in to_slime(batch)]
    args = Namespace(advantage_estimator="grpo", rewards_normalization=True, grpo_std_normalization=False)
    pairs = zip(samples, post_process_rewards(args, samples)[1], strict=True)
    assert {sample.tokens[-1]: value for sample, value in pairs if sample.tokens[-1]} == expected


async def test_a_debate_goes_from_the_gateway_to_arrays(start_gateway):
    async with start_gateway() as gateway, GatewayClient(gateway.url) as client:
        reply = gateway.encode("Fine<|im_end|>")
        gateway.engine.script = lambda _: reply
        batch = await client.run_batch(
            [{"raw_prompt": "1,10 0,14"}], debate, n=2, agents=AGENTS, select="all"
        )
    found = arrays(batch)
    trained = found["loss_mask"] == 1
    assert found["token_rewards"].sum(axis=1).tolist() == [10, 1, 14, 0]
    before_end = [0] * (len(reply) - 1)
    assert found["token_rewards"][1][trained[1]].tolist() == [*before_end, 0.25, *before_end, 0.75]
    assert found["token_advantages"][trained][:: len(reply)].tolist() == [-2, 0.5, 0.5, 2, -0.5, -0.5]
