"""verl's own worker, load balancer, queue, replay buffer and estimator. SGLang is scripted, or real."""

import asyncio
from contextlib import asynccontextmanager
from copy import deepcopy
from pathlib import Path
from uuid import uuid4

import pytest
import ray
import torch
import transfer_queue as tq
import verl
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from verl.experimental.agent_loop.agent_loop import DictConfigWrap
from verl.trainer.ppo.core_algos import AdvantageEstimator
from verl.trainer.ppo.ray_trainer import compute_advantage
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopWorkerTQ
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer
from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories
from verl.utils import tensordict_utils
from verl.utils.model import compute_position_id_with_mask
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.router import get_router_handle
from verl.workers.rollout.sglang_rollout.utils import SGLANG_LORA_NAME

from client_sdk import GatewayClient
from client_sdk.export import to_verl, to_verl_queue
from client_sdk.export.verl_hook import VerlLoop
from gateway_service.local_engine.checkpoint import checkpoint_folder
from tests.export.sharing import assert_shares_nothing, nested_batch
from tests.export.support import AGENTS, agent, batch_of, debate, debate_batch, debated, episode, mixed_batch
from tests.full.trainers.conftest import MAIN_PYTHON
from tests.full.trainers.models import MODEL, adapted_model, assert_sampled_from, random_model
from tools.support.processes import ServeProcess, free_port
from tools.support.scripted_engine import Scripted, ScriptedEngine

REPLY = [504, 2988, 2]
PORT = free_port()
GRPO = {"adv_estimator": AdvantageEstimator.GRPO, "norm_adv_by_std_in_grpo": False}

client = GatewayClient(f"http://127.0.0.1:{PORT}", "secret")
loop = VerlLoop(client, agent)
debating = VerlLoop(client, debate, agents=AGENTS, select="all")
strict = VerlLoop(client, agent, error_reward=-1)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    loops = tmp_path_factory.mktemp("verl") / "loops.yaml"
    names = ("loop", "debating", "strict", "on_sglang")
    loops.write_text("".join(f"- name: {name}\n  _target_: {__name__}.{name}\n" for name in names))
    rollout = {
        "name": "sglang",
        "n": 3,
        "temperature": 0.7,
        "agent.default_agent_loop": "loop",
        "agent.agent_loop_config_path": loops,
    }
    overrides = [
        f"actor_rollout_ref.model.path={checkpoint_folder(MODEL)}",
        "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
        "algorithm.adv_estimator=grpo",
        *(f"actor_rollout_ref.rollout.{name}={value}" for name, value in rollout.items()),
    ]
    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        return compose("ppo_trainer", overrides)


@pytest.fixture(scope="module")
def cluster(config):
    ray.init(address="local", num_cpus=4, include_dashboard=False, object_store_memory=2**27)
    tq.init(config.transfer_queue)
    yield
    tq.close()
    ray.shutdown()


@pytest.fixture(scope="module")
async def engine():
    gateway = ServeProcess("--model", MODEL, "--engine", "none", "--admin-key", "secret", port=PORT)
    gateway.command[0] = MAIN_PYTHON
    async with gateway, client, ScriptedEngine(script=lambda _: REPLY, skip_tokenizer=True) as engine:
        yield engine


@asynccontextmanager
async def balancing(url):
    balancer = get_router_handle({url.removeprefix("http://"): None})
    await balancer.get_all_servers.remote()
    others = watches()
    yield balancer
    # A loop watches a balancer until that dies. If it outlived the cluster, its next call would start one.
    ray.kill(balancer)
    await asyncio.wait_for(asyncio.gather(*watches() - others), 60)


def watches():
    return {task for task in asyncio.all_tasks() if task.get_coro().__qualname__ == "WorkerWatch._watch"}


@pytest.fixture(scope="module")
async def balancer(cluster, engine):
    async with balancing(engine.url) as balancer:
        yield balancer


@pytest.fixture(scope="module")
def worker(config, balancer):
    return AgentLoopWorkerTQ.__ray_actor_class__(config, LLMServerClient(config, balancer))


def submit(count, partition="train"):
    """Registers groups as verl's trainer does."""
    uids = [str(uuid4()) for _ in range(count)]
    tags = [{"is_prompt": True, "status": "pending", "global_steps": 5} for _ in uids]
    tq.kv_batch_put(uids, partition, tags=tags)
    return uids


async def roll_out(worker, *prompts, name="loop", validate=False):
    uids = submit(len(prompts), "val" if validate else "train")
    columns = {"uid": uids, "raw_prompt": list(prompts), "index": list(range(len(prompts)))}
    columns["agent_name"] = [name] * len(prompts)
    await worker.generate_sequences(
        tensordict_utils.get_tensordict(columns, {"global_steps": 5, "validate": validate})
    )
    await asyncio.gather(*worker.background_tasks)
    return uids


def advantages_of(count, **filtering):
    """By key, as the trainer would compute them for the next `count` groups. Empties the queue."""
    buffer = ReplayBuffer("sync", {}, 8, "drop", {}, poll_interval=0.1, **filtering)
    meta, _ = buffer.sample(global_steps=5, partition_id="train", batch_size=count)
    data = tq.kv_batch_get(meta.keys, "train", ["uid", "response_mask", "rm_scores"])
    tq.kv_clear(list(tq.kv_list("train")["train"]), "train")
    mask, scores = (torch.nested.to_padded_tensor(data[name], 0) for name in ("response_mask", "rm_scores"))
    proto = verl.DataProto.from_dict(
        {"response_mask": mask, "token_level_rewards": scores}, {"uid": list(data["uid"])}
    )
    rows = compute_advantage_for_multi_trajectories(proto, meta.keys, **GRPO).batch["advantages"]
    return dict(zip(meta.keys, rows[:, 0].tolist(), strict=True))


async def test_the_loop_gives_each_episode_its_advantage_once(worker):
    mixed, lone = await roll_out(worker, "fork 0 fail", "none 1 fail")
    assert advantages_of(2) == {
        f"{mixed}_0_0": 0.5,
        f"{mixed}_0_1": 0.5,
        f"{mixed}_1_0": -0.5,
        f"{lone}_1_0": 0,
    }


async def test_the_loop_gives_each_agent_its_own_baseline_and_each_turn_its_reward(worker):
    (uid,) = await roll_out(worker, "1,10 0,14 fail", name="debating")
    keys = [f"{uid}_{session}_0" for session in (0, 1, 3, 4)]
    data = tq.kv_batch_get(keys, "train")
    assert [fields["episode_agent"] for fields in data["extra_fields"]] == ["solver"] * 2 + ["critic"] * 2
    assert {"raw_prompt", "num_turns", "metrics", "loss_mask"} <= set(data.keys())
    scores = data["rm_scores"][0].tolist()
    assert (scores[len(REPLY) - 1], scores[-1], sum(scores)) == (0.25, 0.75, 1)
    assert advantages_of(1) == dict(zip(keys, [0.5, -0.5, -2, 2], strict=True))


async def test_validation_ends_on_the_main_agents_reward_and_trains_nothing(worker):
    (uid,) = await roll_out(worker, "1,10", name="debating", validate=True)
    assert sorted(tq.kv_list("val")["val"]) == [uid, f"{uid}_0_0", f"{uid}_0_1"]
    assert tq.kv_batch_get([f"{uid}_0_1"], "val")["rm_scores"][0].sum() == 1
    assert not tq.kv_list("train").get("train")


async def test_failures_that_an_option_scores_are_trained(worker):
    mixed, failed = await roll_out(worker, "fail 1 0", "fail", name="strict")
    assert tq.kv_batch_get([f"{mixed}_0_0"], "train")["extra_fields"][0]["episode_stop_reason"] == "error"
    assert advantages_of(2) == {f"{mixed}_0_0": -1, f"{mixed}_1_0": 1, f"{mixed}_2_0": 0} | {
        f"{failed}_{session}_0": 0 for session in range(3)
    }


def test_exported_records_give_each_agent_its_own_baseline(cluster):
    (uid,) = submit(1)
    to_verl_queue(debate_batch(), global_steps=5, uids=[uid] * 3).put()
    assert advantages_of(1) == {f"{uid}_0_0": 0.5, f"{uid}_1_0": -0.5, f"{uid}_3_0": -2, f"{uid}_4_0": 2}


def test_a_data_proto_does_not_measure_one_agents_answer_against_anothers():
    critics = [debated(0.0, reward, main="critic") for reward in (10.0, 14.0)]
    proto = to_verl(batch_of(debated(1.0, 0.0), debated(0.0, 0.0), *critics), pad_token_id=0)
    proto.batch["token_level_rewards"] = proto.batch["rm_scores"]
    assert compute_advantage(proto, **GRPO).batch["advantages"][:, 0].tolist() == [0.5, -0.5, -2, 2]


def test_an_advantage_must_be_the_one_that_verl_is_set_to(config):
    arguments = {"trainer_config": DictConfigWrap(config), "server_manager": None}
    VerlLoop(client, agent, advantage="grpo")(**arguments)
    with pytest.raises(ValueError, match="norm_adv_by_std_in_grpo=False"):
        VerlLoop(client, agent, advantage="mean")(**arguments)


async def test_a_group_with_no_reward_is_a_failure_and_the_dynamic_filter_goes_on(worker):
    dead, unscored, flat, mixed = await roll_out(worker, "fail", "none", "1", "1 0 none")
    tags = tq.kv_list("train")["train"]
    assert [tags[uid]["status"] for uid in (dead, unscored, flat)] == ["failure", "failure", "finished"]
    filtering = {"filter_groups_metric": "acc", "train_batch_size": 1, "gen_batch_size": 1}
    filtering["sync_refill_failed_groups"] = True
    found = advantages_of(1, refill_fn=lambda _: pytest.fail("No group was kept"), **filtering)
    assert found == {f"{mixed}_0_0": 0.5, f"{mixed}_1_0": -0.5}


async def test_the_export_writes_what_verls_own_worker_writes(worker, engine):
    engine.log.clear()
    (theirs,) = await roll_out(worker, "1")
    assert {(sent.sampling["temperature"], sent.sampling["top_p"]) for sent in engine.log} == {(0.7, 1)}
    (ours,) = submit(1)
    batch = await client.run_batch([{"raw_prompt": "1", "uid": ours}], agent, n=3)
    to_verl_queue(batch, global_steps=5).put()

    tags = tq.kv_list("train")["train"]
    assert (tags[ours], tags[f"{ours}_2_0"]) == (tags[theirs], tags[f"{theirs}_2_0"])
    expected, found = (tq.kv_batch_get([f"{uid}_2_0"], "train") for uid in (theirs, ours))
    assert set(expected.keys()) - set(found.keys()) == {"metrics", "index"}
    for name in set(found.keys()) - {"uid"}:
        one, other = found[name][0], expected[name][0]
        if isinstance(other, torch.Tensor):
            torch.testing.assert_close(one, other, rtol=0, atol=0)
        else:
            assert one == other, name
    assert found["input_ids"][0].tolist() == engine.log[-1].prompt + REPLY
    assert len(advantages_of(2)) == 6


def test_exported_records_give_each_episode_its_advantage_once(cluster):
    (uid,) = submit(1)
    to_verl_queue(mixed_batch(), global_steps=5, uids=[uid] * 3).put()
    assert advantages_of(1) == {f"{uid}_0_0": 0.5, f"{uid}_0_1": 0.5, f"{uid}_1_0": -0.5}


async def test_the_gateway_follows_verls_workers(worker, balancer, engine):
    async with ScriptedEngine(script=lambda _: REPLY) as other:
        await roll_out(worker, "1")
        await balancer.add_servers.remote({f"127.0.0.1:{other.port}": None})
        await balancer.remove_servers.remote([f"127.0.0.1:{engine.port}"])
        engine.log.clear()
        await roll_out(worker, "1")
        assert (len(engine.log), len(other.log), len(advantages_of(2))) == (0, 6, 6)
        await balancer.add_servers.remote({f"127.0.0.1:{engine.port}": None})
        await balancer.remove_servers.remote([f"127.0.0.1:{other.port}"])


async def test_a_reply_leaves_a_worker_that_verl_takes_back_while_no_episode_starts(worker, balancer, engine):
    async def hand_over(old, new):
        await balancer.add_servers.remote({f"127.0.0.1:{new.port}": None})
        await balancer.remove_servers.remote([f"127.0.0.1:{old.port}"])
        async with asyncio.timeout(60):
            while [found["url"] for found in await client.list_engines()] != [new.url]:
                await asyncio.sleep(0.05)

    async with ScriptedEngine(script=lambda _: REPLY) as hybrid:
        await roll_out(worker, "1")
        await hand_over(engine, hybrid)
        paused = asyncio.Event()
        hybrid.script = lambda _: Scripted(REPLY, hold=paused, hold_after=1)
        engine.log.clear()
        running = asyncio.create_task(roll_out(worker, "1 0 0.5"))
        await hybrid.asked(3)
        hybrid.pause()
        paused.set()
        await hand_over(hybrid, engine)
        (uid,) = await asyncio.wait_for(running, 60)
    assert len(engine.log) == 6
    found = advantages_of(2)
    assert [found[f"{uid}_{session}_0"] for session in range(3)] == [0.5, -0.5, 0]


@pytest.fixture(scope="module")
async def sample_on_sglang(config, cluster, model, sglang_url, sglang_gateway):
    """Gives the rows that verl's worker puts in the queue, under further settings of its model."""

    async def sample(**settings):
        changed = with_model(config, path=model, **settings)
        worker = AgentLoopWorkerTQ.__ray_actor_class__(changed, LLMServerClient(changed, balancer))
        (uid,) = await roll_out(worker, "1 0", name="on_sglang")
        assert tq.kv_list("train")["train"][uid]["status"] == "finished"
        data = tq.kv_batch_get([f"{uid}_{session}_0" for session in range(3)], "train")
        advantages_of(1)
        columns = (data[name].unbind() for name in ("input_ids", "response_mask", "rollout_log_probs"))
        return list(zip(*columns, strict=True))

    async with GatewayClient(sglang_gateway) as gateway, balancing(sglang_url) as balancer:
        globals()["on_sglang"] = VerlLoop(gateway, agent, sampling={"max_tokens": 4})
        yield sample


def with_model(config, **settings):
    changed = deepcopy(config)
    changed.actor_rollout_ref.model.merge_with(settings)
    return changed


async def test_rows_come_from_the_weights_that_were_pushed(sample_on_sglang, push):
    old, new = random_model(0), random_model(1)
    assert_sampled_from(old, await sample_on_sglang(), temperature=0.7, and_not=[new])
    push(new, "1")
    assert_sampled_from(new, await sample_on_sglang(), temperature=0.7, and_not=[old])


async def test_rows_come_from_the_adapter_that_was_pushed_unless_verl_merges_it(sample_on_sglang, push):
    base, old, new = random_model(0), adapted_model(1), adapted_model(2)
    push(old, "1", adapter=SGLANG_LORA_NAME)
    assert_sampled_from(old, await sample_on_sglang(lora_rank=4), temperature=0.7, and_not=[base, new])
    push(new, "2", adapter=SGLANG_LORA_NAME)
    assert_sampled_from(new, await sample_on_sglang(lora={"rank": 4}), temperature=0.7, and_not=[base, old])
    merging = await sample_on_sglang(lora_rank=4, lora={"merge": True})
    assert_sampled_from(base, merging, temperature=0.7, and_not=[old, new])


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 4}])
def test_an_adapter_that_verl_does_not_train_is_refused(config, settings):
    with pytest.raises(ValueError, match="adapter='mine'"):
        VerlLoop(client, agent, adapter="mine")(
            trainer_config=DictConfigWrap(with_model(config, **settings)), server_manager=None
        )


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("trainer.use_v1", False),
        ("actor_rollout_ref.rollout.name", "hf"),
        ("actor_rollout_ref.rollout.top_k", 9),
    ],
)
def test_settings_that_the_loop_cannot_serve_are_refused(config, path, value):
    changed = deepcopy(config)
    OmegaConf.update(changed, path, value)
    with pytest.raises(ValueError, match=path.rpartition(".")[2]):
        loop(trainer_config=DictConfigWrap(changed), server_manager=None)


def test_a_data_proto_has_one_padded_row_an_episode():
    proto = to_verl(mixed_batch(), pad_token_id=99, max_prompt_length=4, max_response_length=5)
    proto.check_consistency()
    assert {name: proto.batch[name].tolist() for name in ("input_ids", "attention_mask", "rm_scores")} == {
        "input_ids": [
            [99, 99, 1, 2, 3, 4, 5, 6, 99],
            [99, 1, 2, 10, 11, 99, 99, 99, 99],
            [99, 99, 99, 0, 0, 99, 99, 99, 99],
        ],
        "attention_mask": [
            [0, 0, 1, 1, 1, 1, 1, 1, 0],
            [0, 1, 1, 1, 1, 0, 0, 0, 0],
            [0, 0, 0, 1, 1, 0, 0, 0, 0],
        ],
        "rm_scores": [[0, 0, 0, 1, 0], [0] * 5, [0.5, 0, 0, 0, 0]],
    }
    assert proto.batch["position_ids"].equal(compute_position_id_with_mask(proto.batch["attention_mask"]))
    assert proto.batch["rollout_log_probs"][0].tolist() == [-3 / 64, 0, 0, -6 / 64, 0]
    assert proto.meta_info["reward_extra_keys"] == ["acc"]
    assert proto.non_tensor_batch["acc"].tolist() == [1, 0, 0.5]
    assert proto.non_tensor_batch["left_out_tokens"].tolist() == [2, 0, 2]

    proto.batch["token_level_rewards"] = proto.batch["rm_scores"]
    advantages = compute_advantage(proto, **GRPO).batch["advantages"]
    assert advantages.tolist() == [[0.5, 0, 0, 0.5, 0], [-0.5, 0, 0, 0, 0], [0] * 5]


def test_a_metric_cannot_replace_one_of_verls_columns():
    with pytest.raises(ValueError, match="Rename that reward metric"):
        to_verl([episode(1.0, reward_metrics={"uid": 1.0})], pad_token_id=0)


def test_a_change_to_one_part_of_a_data_proto_changes_nothing_else():
    batch = nested_batch()
    assert_shares_nothing(to_verl(batch, pad_token_id=0), batch)


async def test_a_change_to_one_output_of_the_loop_changes_nothing_else(config, balancer):
    agent_loop = loop(trainer_config=DictConfigWrap(config), server_manager=LLMServerClient(config, balancer))
    fields = {"uid": "one", "session_id": 0, "global_steps": 5, "raw_prompt": "fork"}
    outputs = await agent_loop.run({}, **fields)
    assert len(outputs) == 2
    assert_shares_nothing(outputs, fields)
