"""The trainers' few classes are stood in for. tests/full/slime runs their own code, from checkouts."""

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
from tests.export.support import AGENTS, agent, debate, episode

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
    adapter: SimpleNamespace | None = None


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

        async def run_miles(prompt, index=0, adapter=None, evaluation=False, hook=None):
            sample = Sample(prompt, index, index // 3, adapter=adapter)
            call = SimpleNamespace(
                args=args, state=state, sample=sample, sampling_params=SAMPLING, evaluation=evaluation
            )
            return (await (hook or MilesGenerate(client, agent))(call)).samples

        yield SimpleNamespace(
            run=run,
            run_miles=run_miles,
            generate=generate,
            args=args,
            state=state,
            client=client,
            engine=gateway.engine,
            reply=reply,
            decode=gateway.decode,
        )


async def test_an_episode_counts_once_in_its_own_group_and_a_failure_not_at_all(slime):
    prompts = ["fork 0 fail"] * 3 + ["4 none 4"] * 3
    episodes = await asyncio.gather(*(slime.run(prompt, index) for index, prompt in enumerate(prompts)))
    samples = [sample for found in episodes for sample in found]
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
    samples = [sample for found in episodes for sample in found]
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
    samples = await slime.run_miles("fork", 2)
    assert [(sample.rollout_id, sample.reward) for sample in samples] == [(2, 1), (2, 1)]


async def test_a_trainer_that_counts_rows_gets_the_main_one_and_a_warning(slime, monkeypatch, caplog):
    for run, name, value, flag in [
        (slime.run, "use_dynamic_batch_size", False, "Without --use-dynamic-batch-size"),
        (slime.run_miles, "train_backend", "fsdp", "With --train-backend fsdp"),
        (slime.run_miles, "indep_dp", True, "With --indep-dp"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(slime.args, name, value, raising=False)
            [sample] = await run("fork")
            await slime.run("fork")
        assert sample.metadata["episode"]["left_out_tokens"] == len(slime.reply)
        assert caplog.text.count(flag) == 1


async def test_miles_cannot_swallow_a_refusal(slime):
    slime.args.eval_num_gpus = 1
    for evaluation in (False, True):
        with pytest.raises(BaseException, match="--eval-num-gpus") as raised:
            await slime.run_miles("1", evaluation=evaluation)
        assert not isinstance(raised.value, Exception)
    assert await slime.client.list_engines() == []


async def test_a_second_router_never_joins_the_pool(slime):
    await slime.run("1")
    slime.args.sglang_router_ip = "localhost"
    with pytest.raises(ValueError, match="two routers"):
        await slime.run("1", evaluation=True)
    assert [engine["url"] for engine in await slime.client.list_engines()] == [slime.engine.url]


async def test_the_trainers_template_kwargs_reach_the_template_under_the_hooks_own(slime):
    slime.args.apply_chat_template_kwargs = {"enable_thinking": False}
    prompts = []
    for own in ({}, {"other": 1}, {"enable_thinking": True}):
        generate = SlimeGenerate(slime.client, agent, template_kwargs=own)
        sample = await generate(slime.args, Sample("1", 0), SAMPLING, evaluation=True)
        prompts.append(slime.decode(sample.tokens[: -sample.response_length]))
    assert [prompt.endswith("</think>\n\n") for prompt in prompts] == [True, True, False]


async def test_sessions_sample_from_the_adapter_that_miles_trains(slime, monkeypatch):
    asked = []

    async def run_episode(*_, adapter, cache_salt=None, **options):
        asked.append((adapter, cache_salt))
        return episode(1.0)

    monkeypatch.setattr(slime.client, "run_episode", run_episode)
    await slime.run_miles("1")
    slime.args.lora_rank = 8
    await slime.run_miles("1")
    await slime.run_miles("1", evaluation=True)
    for _ in range(2):
        await slime.run_miles("1", adapter=SimpleNamespace(name="math", slot=0))
    slime.args.lora_train_only = True
    await slime.run_miles("1")
    names, salts = zip(*asked, strict=True)
    assert names == (None, "miles_lora", "miles_lora", "__miles_slot_0", "__miles_slot_0", None)
    assert len({None, *salts[3:5]}) == 3


@pytest.mark.parametrize("options", [{"adapter": "mine"}, {"agents": {"*": {"adapter": "mine"}}}])
async def test_trained_tokens_come_from_no_other_adapter(slime, options):
    for slime.args.lora_rank in (0, 8):
        with pytest.raises(BaseException, match="cannot come from adapter='mine'"):
            await slime.run_miles("1", hook=MilesGenerate(slime.client, agent, **options))


async def test_trained_tokens_do_not_come_from_the_base_model_of_an_adapter(slime):
    slime.args.lora_rank = 8
    with pytest.raises(BaseException, match="cannot come from adapter=None"):
        await slime.run_miles("1", hook=MilesGenerate(slime.client, agent, agents={"*": {"adapter": None}}))


async def test_two_adapters_groups_of_one_number_have_a_baseline_each(slime):
    samples = [*await slime.run("1", 0), *await slime.run("0", 1)]
    samples += [*await slime.run("10", 0), *await slime.run("14", 1)]
    for sample, name in zip(samples, "aabb", strict=True):
        sample.adapter = SimpleNamespace(name=name)
    assert post_process_rewards(slime.args, samples)[1] == [0.5, -0.5, -2, 2]


async def test_a_call_from_a_second_event_loop_gets_its_sample(slime):
    await slime.run("1")
    sample = await asyncio.to_thread(asyncio.run, slime.run("4", evaluation=True))
    assert sample.reward == 4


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
    with pytest.raises(ValueError, match="--rollout-stop-token-ids"):
        await slime.run("1", sampling=SAMPLING | {"stop_token_ids": [5]})
    with pytest.raises(ValueError, match="--eval-min-new-tokens"):
        await slime.run("1", sampling=SAMPLING | {"min_new_tokens": 5}, evaluation=True)
    slime.args.use_opd = True
    for name, value in [
        ("apply_chat_template", True),
        ("chat_template_path", "fixed.jinja"),
        ("eval_reward_key", "score"),
        ("use_rollout_indexer_replay", True),
        ("opd_type", "sglang"),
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
