"""verl's own workers and processor, on rows made by hand. Nothing here starts Ray."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transfer_queue as tq
import verl
from hydra import compose, initialize_config_dir
from transformers import AutoProcessor, Qwen3VLForConditionalGeneration
from verl.experimental.agent_loop.agent_loop import AgentLoopOutput, AgentLoopWorker, DictConfigWrap
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopWorkerTQ
from verl.utils import hf_processor, tensordict_utils
from verl.utils.model import extract_multi_modal_inputs

from client_sdk.export import to_verl, to_verl_queue
from client_sdk.export.verl_hook import VerlLoop
from client_sdk.export.verl_workers import WorkerWatch
from tests.export.rich_rows import ByHand, with_experts, with_stray, with_teacher
from tests.export.support import agent, batch_of, debated, episode, row
from tests.full.trainers.vision import opened, saved_row

REPLAY = "actor_rollout_ref.rollout.enable_rollout_routing_replay=True"
loop = None


@pytest.fixture(scope="module")
def processor(vision_model):
    return hf_processor(vision_model)


@pytest.fixture(scope="module")
def batch(vision_model):
    rows = [saved_row(vision_model), row(), with_stray(row())]
    return batch_of(*(episode(float(reward), with_experts(one)) for reward, one in enumerate(rows)))


@pytest.fixture
def configure(vision_model, tmp_path):
    (tmp_path / "loops.yaml").write_text(f"- name: loop\n  _target_: {__name__}.loop\n")
    rollout = {"name": "sglang", "n": 3, "prompt_length": 16, "response_length": 24}
    rollout |= {"agent.default_agent_loop": "loop", "agent.agent_loop_config_path": tmp_path / "loops.yaml"}
    settings = [f"actor_rollout_ref.rollout.{name}={value}" for name, value in rollout.items()]
    settings += [f"actor_rollout_ref.model.path={vision_model}", "algorithm.adv_estimator=grpo"]

    def configure(*more):
        with initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
            return compose("ppo_trainer", [*settings, *more])

    return configure


@pytest.fixture
def roll_out(monkeypatch):
    """Gives the fields that reach the queue, by key, from verl's worker and from the loop itself."""
    queue = {}

    def put(keys, partition_id, fields, tags):
        queue.update({key: {name: fields[name][at] for name in fields.keys()} for at, key in enumerate(keys)})  # noqa: SIM118

    async def async_put(**arguments):
        put(**arguments)

    async def nothing(*_, **__):
        return {}

    monkeypatch.setattr(WorkerWatch, "follow", nothing)
    stand_ins = {"kv_batch_put": put, "async_kv_batch_put": async_put, "init": lambda: None}
    for name, stand_in in (stand_ins | {"async_kv_put": nothing, "async_kv_list": nothing}).items():
        monkeypatch.setattr(tq, name, stand_in)

    async def roll_out(config, client, teacher=None):
        monkeypatch.setitem(globals(), "loop", VerlLoop(client, agent))
        worker = AgentLoopWorkerTQ.__ray_actor_class__(config, SimpleNamespace(_load_balancer=None))
        if teacher:
            config.distillation.enabled = worker.distillation_enabled = True
            worker.teacher_key = "data_source"
            worker.teacher_server_manager = SimpleNamespace(compute_teacher_logprobs_single=teacher)
        prompts = {"uid": ["g"], "raw_prompt": ["Hi"], "index": [0]}
        await worker.generate_sequences(tensordict_utils.get_tensordict(prompts, {"global_steps": 5}))
        await asyncio.gather(*worker.background_tasks)
        return queue

    return roll_out


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


async def test_the_export_writes_what_verls_worker_makes_of_the_loop(batch, configure, roll_out, processor):
    client = ByHand(*batch.episodes)
    theirs = await roll_out(configure(REPLAY), client)
    assert {tuple(options["record"]) for options in client.options} == {("routed_experts",)}
    ours = to_verl_queue(batch, global_steps=5, processor=processor)
    assert sorted(theirs) == ours.keys == ["g_0_0", "g_1_0", "g_2_0"]
    for key, fields in zip(ours.keys, ours.fields, strict=True):
        for name in ("input_ids", "position_ids", "routed_experts", "multi_modal_inputs"):
            assert_same(fields[name], theirs[key][name])
    assert ours.fields[0]["multi_modal_inputs"].keys() == {"pixel_values", "image_grid_thw", "images_seqlens"}


async def test_a_data_proto_is_what_verls_older_worker_makes(batch, configure, processor):
    worker = AgentLoopWorker(configure(), None)
    rows = [with_teacher(one.main) for one in batch.episodes[:2]]
    outputs = []
    for one in rows:
        ids = one.prompt_ids + one.response_ids
        # As verl's SGLang server shapes a teacher's answer: position t holds token t + 1.
        scores = [0.0] * len(one.prompt_ids) + one.teacher_logprobs
        teacher = {
            "teacher_ids": torch.tensor([[token] for token in [*ids[1:], 0]], dtype=torch.int32),
            "teacher_logprobs": torch.tensor([[score] for score in [*scores[1:], 0.0]]),
        }
        output = AgentLoopOutput(
            prompt_ids=one.prompt_ids,
            response_ids=one.response_ids,
            response_mask=one.response_mask,
            response_logprobs=one.response_logprobs,
            routed_experts=one.routed_experts,
            multi_modal_data={"images": opened(one)} if one.images else None,
            reward_score=1.0,
            metrics={},
            extra_fields=teacher,
        )
        outputs.append(await worker._agent_loop_postprocess(output, False, raw_prompt="Hi"))
    theirs = worker._postprocess(outputs)
    ours = to_verl(
        batch_of(*(episode(1.0, one) for one in rows)),
        pad_token_id=worker.tokenizer.pad_token_id,
        processor=processor,
        max_prompt_length=16,
        max_response_length=24,
    )
    assert_same(ours.batch.to_dict(), theirs.batch.to_dict())
    assert_same(*(list(one.non_tensor_batch["multi_modal_inputs"]) for one in (ours, theirs)))


def test_the_model_gives_the_rows_logprobs_on_a_data_proto(batch, processor, vision_model):
    proto = to_verl(batch, pad_token_id=0, processor=processor)
    inputs = extract_multi_modal_inputs(proto.non_tensor_batch["multi_modal_inputs"])
    del inputs["images_seqlens"]
    ids, width = proto.batch["input_ids"], proto.batch["responses"].shape[1]
    with torch.inference_mode():
        logits = Qwen3VLForConditionalGeneration.from_pretrained(vision_model)(
            ids, proto.batch["attention_mask"], proto.batch["position_ids"].transpose(0, 1), **inputs
        ).logits
    found = (
        logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[-width:, 0]
        * proto.batch["response_mask"][0]
    )
    seen = batch.episodes[0].main
    assert np.abs(found.numpy() - seen.response_logprobs).max() < 1e-4
    swapped = saved_row(vision_model, "swapped").response_logprobs
    assert np.abs(found.numpy() - swapped).max() > 1e-2


def test_a_processor_that_is_not_verls_is_refused(batch, vision_model):
    with pytest.raises(ValueError, match=r"get_rope_index.*hf_processor"):
        to_verl(batch, pad_token_id=0, processor=AutoProcessor.from_pretrained(vision_model))


async def test_the_other_agents_rows_get_their_images_too(configure, roll_out, vision_model):
    episodes = [debated(1.0, 10.0), debated(0.0, 14.0)]
    critic = saved_row(vision_model, kind="branch")
    critic.agent, critic.reward_score = "critic", 10.0
    episodes[0].trajectories[1] = critic
    queue = await roll_out(configure(), ByHand(*episodes))
    assert {fields["position_ids"].shape[0] for fields in queue.values()} == {4}
    assert [key for key, fields in queue.items() if fields["multi_modal_inputs"]] == ["g_3_0", "g_5_0"]


async def test_limits_on_pixels_that_are_not_the_engines_are_named(batch, configure, roll_out, caplog):
    resizing = "+data.mm_processor_kwargs={min_pixels:65536,max_pixels:65536}"
    assert "g_0_0" not in await roll_out(configure(resizing), ByHand(*batch.episodes))
    assert "Give it the engine's limits on pixels" in caplog.text


async def test_with_distillation_each_row_gets_the_teacher(configure, roll_out, vision_model):
    async def teacher(sequence_ids, multi_modal_data, **_):
        assert len(multi_modal_data["images"]) == 2
        return torch.tensor(sequence_ids)[:, None], torch.zeros(len(sequence_ids), 1)

    forked = episode(1.0, saved_row(vision_model), row(kind="branch"))
    queue = await roll_out(configure(), ByHand(forked), teacher)
    assert sorted(queue) == ["g_0_0", "g_1_0", "g_2_0"]
    assert all("teacher_logprobs" in fields for fields in queue.values())


@pytest.mark.parametrize(
    ("extra", "named"), [("routed_experts", "routing_replay"), ("sampling_mask", "no field")]
)
def test_a_record_that_verl_would_not_use_is_refused(configure, extra, named):
    with pytest.raises(ValueError, match=named):
        VerlLoop(ByHand(), agent, record=[extra])(
            trainer_config=DictConfigWrap(configure()), server_manager=None
        )
