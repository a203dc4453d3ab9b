"""TRL's `GRPOTrainer`, and the rollout loop of its `AsyncGRPOTrainer`, against real SGLang."""

import asyncio
import queue
import threading
from types import SimpleNamespace

import pytest
from datasets import Dataset
from peft import IA3Config, get_peft_model
from transformers import AutoTokenizer
from trl import GRPOConfig
from trl.trainer.async_grpo_config import AsyncGRPOConfig
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop

from client_sdk import GatewayClient, RolloutError, SyncGatewayClient
from client_sdk.export import push_weights
from client_sdk.export.trl_async_hook import AsyncTrlRollout
from client_sdk.export.trl_hook import TrlRollout, WeightSync, episode_reward
from examples.train_grpo.training import CheckedTrainer
from tests.engines.support import until
from tests.export.support import agent
from tests.full.trainers.models import (
    ADMIN_KEY,
    adapted_model,
    assert_sampled_from,
    random_lora,
    random_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")

SHORT = {"max_tokens": 4}


@pytest.fixture(scope="module")
def client(sglang_gateway, sglang_url):
    with SyncGatewayClient(sglang_gateway) as client:
        client.add_engine(sglang_url)
        yield client


@pytest.fixture
def make_trainer(model, client, push, tmp_path):
    """The trainer ends the run if a logprob of its own differs from the recorded one."""

    async def runner(*, session, raw_prompt, sample_index):
        return await agent(session=session, raw_prompt=raw_prompt, repeat_index=sample_index)

    def make(network=model, peft_config=None, beta=0.0, **options):
        settings = {"use_cpu": True, "bf16": False, "report_to": "none", "logging_steps": 1, "max_steps": 3}
        settings |= {"per_device_train_batch_size": 2, "num_generations": 2, "learning_rate": 0.03}
        return CheckedTrainer(
            model=network,
            args=GRPOConfig(str(tmp_path), temperature=0.7, beta=beta, **settings),
            train_dataset=Dataset.from_list([{"prompt": "1 0"}] * 4),
            processing_class=AutoTokenizer.from_pretrained(model),
            rollout_func=TrlRollout(client, runner, sampling=SHORT, **options),
            reward_funcs=episode_reward,
            peft_config=peft_config,
        )

    return make


def sampled_rows(client, **options):
    batch = client.run_batch([{"raw_prompt": "1"}], agent, n=2, sampling=SHORT, **options)
    rows = [episode.main for episode in batch.episodes]
    return [(row.prompt_ids + row.response_ids, row.response_mask, row.response_logprobs) for row in rows]


def test_each_step_is_sampled_from_its_own_weights(make_trainer, client, sglang_url, tmp_path):
    (tmp_path / "mount").symlink_to(tmp_path / "weights")
    trainer = make_trainer()
    trainer.add_callback(
        WeightSync(trainer, sglang_url, admin_key=ADMIN_KEY, worker_folder=tmp_path / "mount")
    )
    trainer.train()
    assert len(trainer.steps) == 3
    assert_sampled_from(trainer.model, sampled_rows(client), temperature=1, and_not=[random_model(0)])


def new_adapter():
    return {"peft_config": random_lora()}


def adapter_with_a_reference():
    return {"network": adapted_model(1), "beta": 0.1}


def adapter_that_transformers_loaded():
    network = random_model(0)
    network.add_adapter(random_lora())
    return {"network": network}


@pytest.mark.parametrize("start", [new_adapter, adapter_with_a_reference, adapter_that_transformers_loaded])
def test_each_step_is_sampled_from_its_own_adapter(make_trainer, client, sglang_url, start):
    trainer = make_trainer(**start())
    trainer.add_callback(WeightSync(trainer, sglang_url, admin_key=ADMIN_KEY))
    trainer.train()
    assert len(trainer.steps) == 3
    rows = sampled_rows(client, adapter="trl-policy")
    assert_sampled_from(trainer.model, rows, temperature=1, and_not=[random_model(0)])


def test_what_weight_sync_pushes_is_sampled_also_under_use_vllm(make_trainer, sglang_url):
    trainer = make_trainer(peft_config=random_lora())
    trainer.args.use_vllm = True
    trainer.add_callback(WeightSync(trainer, sglang_url, admin_key=ADMIN_KEY))
    trainer.train()
    assert len(trainer.steps) == 3


def test_an_adapter_that_nothing_pushes_is_refused(make_trainer):
    trainer = make_trainer(peft_config=random_lora(), check_weights=False)
    with pytest.raises(ValueError, match=r"WeightSync.*adapter=NAME"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_an_adapter_pushed_in_another_way_goes_by_its_own_name(make_trainer, push):
    trainer = make_trainer(adapted_model(1), adapter="mine")
    push(trainer.model, "0", adapter="mine")
    with pytest.raises(RolloutError, match="at step 1, but the engine sampled from the weights '0'"):
        trainer.train()
    assert len(trainer.steps) == 1


@pytest.mark.parametrize(
    ("config", "setting"),
    [
        (random_lora(use_rslora=True), "use_rslora"),
        (random_lora(use_dora=True), "use_dora"),
        (random_lora(alpha_pattern={"q_proj": 2}), "alpha_pattern"),
        (random_lora(modules_to_save=["norm"]), "modules_to_save"),
        (random_lora(init_lora_weights="pissa"), "init_lora_weights"),
        (IA3Config(task_type="CAUSAL_LM"), "peft_type"),
    ],
)
def test_an_adapter_that_sglang_would_serve_otherwise_is_refused(make_trainer, sglang_url, config, setting):
    with pytest.raises(ValueError, match=setting):
        WeightSync(make_trainer(peft_config=config), sglang_url)


def test_an_adapter_must_be_all_that_is_trained(make_trainer, sglang_url):
    network = adapted_model(1)
    network.base_model.model.model.norm.requires_grad_(True)
    with pytest.raises(ValueError, match=r"norm\.weight is trained too"):
        WeightSync(make_trainer(network), sglang_url)
    named = get_peft_model(random_model(0), random_lora(), adapter_name="other")
    with pytest.raises(ValueError, match="adapter_name"):
        WeightSync(make_trainer(named), sglang_url)


def test_sglang_refuses_a_push_without_its_admin_key(model, sglang_url):
    with pytest.raises(RolloutError, match="--admin-api-key"):
        push_weights(sglang_url, model, "1")


async def first_group(model, sglang_url, rollout, tmp_path, version, lora_name, **settings):
    """What the loop hands to the trainer, when that has synced its weights `version` times."""
    rewards = iter(range(10**6))

    class Loop(AsyncRolloutLoop):
        async def generate_one(self, prompt, tools, group_id=0):
            return await rollout(self, str(next(rewards)), group_id)

    defaults = {"use_cpu": True, "bf16": False, "report_to": "none", "score_centering": False}
    defaults |= {"num_generations": 2, "max_completion_length": 4, "max_concurrent_rollouts": 2}
    samples, stop = queue.Queue(), asyncio.Event()
    loop = Loop(
        config=AsyncGRPOConfig(str(tmp_path), vllm_server_base_url=sglang_url, **defaults | settings),
        model_name=model,
        dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": "Hi"}]}]),
        reward_funcs=[],
        processing_class=AutoTokenizer.from_pretrained(model),
        eos_token_ids=[2],
        rollout_buffer=samples,
        model_version_value=SimpleNamespace(value=version),
        token_allowance=SimpleNamespace(value=1),
        heartbeat_value=SimpleNamespace(value=0),
        failed_event=threading.Event(),
        exception_info_queue=queue.Queue(),
        metrics_queue=queue.Queue(),
        lora_name=lora_name,
    )
    running = asyncio.create_task(loop._run_loops(stop))
    try:
        await until(lambda: samples.qsize() >= 2 or running.done())
    finally:
        stop.set()
        await running
    return [(row.input_ids, row.completion_mask, row.old_log_probs) for row in samples.queue]


@pytest.fixture
async def rollout(sglang_gateway, client):
    async with GatewayClient(sglang_gateway) as gateway:
        yield AsyncTrlRollout(gateway, agent)


async def test_the_async_loop_samples_from_the_adapter_of_its_version(
    model, sglang_url, rollout, push, tmp_path
):
    networks = {version: adapted_model(version) for version in (1, 2)}
    for version, network in networks.items():
        push(network, str(version), adapter=f"trl-policy-v{version}")
    for version, other in ((1, 2), (2, 1)):
        rows = await first_group(model, sglang_url, rollout, tmp_path, version, "trl-policy")
        assert_sampled_from(
            networks[version], rows, temperature=1, and_not=[networks[other], random_model(0)]
        )


async def test_the_async_loop_samples_from_whole_weights(model, sglang_url, rollout, push, tmp_path):
    push(random_model(1), "1")
    rows = await first_group(model, sglang_url, rollout, tmp_path, 1, None)
    assert_sampled_from(random_model(1), rows, temperature=1, and_not=[random_model(0)])
    assert max(sum(mask) for _, mask, _ in rows) == 2 * 4


@pytest.mark.parametrize("settings", [{"score_centering": True}, {"min_p": 0.1}])
async def test_settings_that_the_async_loop_cannot_serve_end_it(
    model, sglang_url, rollout, tmp_path, settings
):
    with pytest.raises(ValueError, match=next(iter(settings))):
        await first_group(model, sglang_url, rollout, tmp_path, 1, None, **settings)
