"""Neither slime nor miles can be installed from an index, so their few classes are stood in for."""

import asyncio
import sys
from argparse import Namespace
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from types import SimpleNamespace

import pytest

from client_sdk import GatewayClient
from client_sdk.export.slime_hook import MilesGenerate, SlimeGenerate, keep_group, post_process_rewards
from tests.export.sharing import assert_shares_nothing
from tests.export.support import AGENTS, agent, debate

SAMPLING = {"temperature": 0.7, "top_p": 1.0, "top_k": -1, "max_new_tokens": 32, "stop": None}


@dataclass
class Sample:
    Status = Enum("Status", {name.upper(): name for name in ("pending", "completed", "truncated", "aborted")})

    prompt: str
    index: int
    group_index: int | None = 0
    label: str | None = None
    metadata: dict = field(default_factory=dict)
    status: Enum = Status.PENDING


@pytest.fixture
async def slime(start_gateway, monkeypatch):
    async with start_gateway(engines=()) as gateway, GatewayClient(gateway.url) as client:
        reply = gateway.encode("Fine<|im_end|>")
        gateway.engine.script = lambda _: reply
        state = SimpleNamespace(aborted=False)
        for name, module in {
            "slime.rollout.sglang_rollout": SimpleNamespace(GenerateState=lambda _: state),
            "miles.rollout.base_types": SimpleNamespace(GenerateFnOutput=SimpleNamespace),
        }.items():
            monkeypatch.setitem(sys.modules, name, module)
        args = Namespace(
            sglang_router_ip="127.0.0.1",
            sglang_router_port=gateway.engine.port,
            n_samples_per_prompt=3,
            rollout_max_context_len=None,
            eval_max_context_len=None,
            partial_rollout=False,
            custom_reward_post_process_path="client_sdk.export.slime_hook.post_process_rewards",
            advantage_estimator="grpo",
            rewards_normalization=True,
            grpo_std_normalization=False,
        )
        generate = SlimeGenerate(client, agent)

        def run(prompt, index=0, sampling=SAMPLING, **options):
            return generate(args, Sample(prompt, index, index // 3, metadata={"a": 1}), sampling, **options)

        yield SimpleNamespace(
            run=run,
            generate=generate,
            args=args,
            state=state,
            client=client,
            engine=gateway.engine,
            reply=reply,
        )


async def test_an_episode_counts_once_in_its_own_group_and_a_failure_not_at_all(slime):
    prompts = ["fork 0 fail"] * 3 + ["4 none 4"] * 3
    episodes = await asyncio.gather(*(slime.run(prompt, index) for index, prompt in enumerate(prompts)))
    samples = [sample for episode in episodes for sample in episode]
    assert [sample.rollout_id for sample in samples] == [0, 0, 1, 2, 3, 4, 5]
    assert [sample.remove_sample for sample in samples] == [False, False, False, True, False, True, False]
    raw, advantages = post_process_rewards(slime.args, samples)
    assert (raw, advantages) == ([1, 1, 0, 0.5, 4, 4, 4], [0.5, 0.5, -0.5, 0, 0, 0, 0])
    assert (keep_group(slime.args, episodes[:3]), keep_group(slime.args, episodes[3:])) == (True, False)

    slime.args.grpo_std_normalization = True
    assert post_process_rewards(slime.args, samples)[1][1:4] == pytest.approx([0.7071, -0.7071, 0], abs=1e-4)
    slime.args.advantage_estimator = "ppo"
    assert post_process_rewards(slime.args, samples) == (raw, raw)


async def episodes_of(slime, generate, prompt):
    return await asyncio.gather(
        *(generate(slime.args, Sample(prompt, index), SAMPLING) for index in range(3))
    )


async def test_each_agent_has_its_own_baseline_and_a_frozen_one_its_own_sampling(slime):
    generate = SlimeGenerate(slime.client, debate, agents=AGENTS, select="all", advantage="mean")
    episodes = await episodes_of(slime, generate, "1,10 0,14 fail")
    samples = [sample for episode in episodes for sample in episode]
    labels = [sample.metadata["episode"] for sample in samples]
    assert [found["agent"] for found in labels] == ["critic", "solver", "critic", "solver", None]
    assert [found["stop_reason"] for found in labels] == ["done"] * 4 + ["error"]
    raw, advantages = post_process_rewards(slime.args, samples)
    assert (raw[:4], advantages) == ([10, 1, 14, 0], [-2, 0.5, 2, -0.5, 0])
    names = ("temperature", "top_p", "max_new_tokens")
    sent = Counter(tuple(exchange.sampling[name] for name in names) for exchange in slime.engine.log)
    assert sent == {(0.7, 1, 32): 9, (0, 0.5, 7): 3}


@pytest.mark.parametrize(("prompt", "kept"), [("1,10 1,10 fail", False), ("1,10 1,14 fail", True)])
async def test_a_group_is_kept_if_one_agents_rewards_differ(slime, prompt, kept):
    episodes = await episodes_of(slime, SlimeGenerate(slime.client, debate, agents=AGENTS), prompt)
    assert keep_group(slime.args, episodes) is kept


@pytest.mark.parametrize(
    ("options", "prompt", "reason"),
    [({"error_reward": -1}, "fail", "error"), ({"max_turns": 1, "limit_reward": -1}, "1", "max_turns")],
)
async def test_a_failure_that_an_option_scores_is_trained(slime, options, prompt, reason, caplog):
    [sample] = await SlimeGenerate(slime.client, agent, **options)(slime.args, Sample(prompt, 0), SAMPLING)
    assert (sample.status, sample.remove_sample, sample.reward) == (Sample.Status.COMPLETED, False, -1)
    assert (sample.metadata["episode"]["stop_reason"], 1 in sample.loss_mask) == (reason, True)
    assert post_process_rewards(slime.args, [sample, *await slime.run("1", 1)])[1] == [-1, 1]
    assert "failed" not in caplog.text


@pytest.mark.parametrize(
    ("advantage", "way_out"), [("grpo", "--advantage-estimator grpo"), ("rloo", "to_arrays")]
)
async def test_an_advantage_that_the_trainer_is_not_set_to_is_refused(slime, advantage, way_out):
    with pytest.raises(ValueError, match=way_out):
        await SlimeGenerate(slime.client, agent, advantage=advantage)(slime.args, Sample("1", 0), SAMPLING)


async def test_the_sample_holds_what_the_trainers_router_sampled_with_the_trainers_settings(slime):
    [sample] = await slime.run("1")
    first, second = slime.engine.log
    assert sample.tokens == second.prompt + second.ids
    assert sample.tokens[: -sample.response_length] == first.prompt
    kept = [value for value, bit in zip(sample.rollout_log_probs, sample.loss_mask, strict=True) if bit]
    assert kept == first.logprobs + second.logprobs
    assert (sample.status, sample.response, sample.metadata["a"]) == (Sample.Status.COMPLETED, "Fine", 1)
    for exchange in (first, second):
        sent = [
            exchange.sampling[name]
            for name in ("temperature", "top_p", "frequency_penalty", "max_new_tokens")
        ]
        assert sent == [0.7, 1, 0, 32]


async def test_an_aborted_rollout_ends_its_episodes_and_their_samples_can_run_again(slime):
    slime.args.partial_rollout = True
    waiting = asyncio.create_task(slime.run("hang"))
    await slime.engine.asked(2)
    slime.state.aborted = True
    sample = await waiting
    assert (sample.status, sample.remove_sample, sample.loss_mask) == (Sample.Status.ABORTED, True, [0])
    assert await slime.client.list_sessions() == []

    slime.state.aborted, sample.prompt = False, "1"
    again = await slime.generate(slime.args, sample, SAMPLING)
    assert (again.status, again.remove_sample, again.reward) == (Sample.Status.COMPLETED, False, 1)


async def test_evaluation_gets_one_sample_an_episode_and_may_cut_the_distribution(slime):
    sample = await slime.run("fork", sampling=SAMPLING | {"top_p": 0.9}, evaluation=True)
    assert (sample.reward, sample.metadata["episode"]["left_out_tokens"]) == (1, len(slime.reply))
    assert slime.engine.log[0].sampling["top_p"] == 0.9


async def test_miles_takes_one_input(slime):
    call = SimpleNamespace(
        args=slime.args,
        state=slime.state,
        sample=Sample("fork", 2),
        sampling_params=SAMPLING,
        evaluation=False,
    )
    output = await MilesGenerate(slime.client, agent)(call)
    assert [(sample.rollout_id, sample.reward) for sample in output.samples] == [(2, 1), (2, 1)]


async def test_a_change_to_one_sample_changes_nothing_else(slime):
    sample = Sample("fork", 0, label=["4"], metadata={"tests": ["a"]})
    samples = await slime.generate(slime.args, sample, SAMPLING)
    assert len(samples) == 2
    assert_shares_nothing(samples, sample)


async def test_rewards_that_are_their_own_advantages_come_in_two_lists(slime):
    slime.args.advantage_estimator = "ppo"
    samples = await slime.run("1")
    assert_shares_nothing(post_process_rewards(slime.args, samples), samples)


async def test_settings_that_would_train_wrongly_are_refused(slime, monkeypatch):
    with pytest.raises(ValueError, match=r"top_p=0\.9"):
        await slime.run("1", sampling=SAMPLING | {"top_p": 0.9})
    for name, value in [
        ("apply_chat_template", True),
        ("group_rm", True),
        ("custom_reward_post_process_path", None),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(slime.args, name, value, raising=False)
            with pytest.raises(ValueError, match=name.replace("_", "-")):
                await slime.run("1")
    assert slime.engine.log == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timeot": 5}, "Did you mean timeout"),
        ({"sampling": {"temperature": 0.5}}, "from the trainer"),
        ({"session_id": "one"}, "opens many"),
        (
            {"agents": {"*": {"sampling": {"top_p": 0.5}}}},
            r"top_p from the trainer, for the trained agent '\*'",
        ),
        ({"agents": {"a": {"sampling": {"temperature": 0}}}}, "temperature from the trainer"),
        ({"advantage": lambda group: group.rewards}, "to_arrays"),
    ],
)
def test_bad_options_are_refused_when_the_hook_is_made(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SlimeGenerate(GatewayClient(), agent, **options)


def test_a_url_is_not_a_client():
    with pytest.raises(TypeError, match="must be a GatewayClient"):
        SlimeGenerate("http://127.0.0.1:8000", agent)
