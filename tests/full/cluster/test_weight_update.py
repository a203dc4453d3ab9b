"""A real model behind the balancer: a batch, new weights, and another batch."""

import shutil
from pathlib import Path

import torch
from openai import AsyncOpenAI
from safetensors.torch import load_file, save_file

from client_sdk import GatewayClient, TaskResult
from gateway_service.local_engine.checkpoint import checkpoint_folder
from gateway_service.local_engine.scoring import largest_logprob_gap
from tools.cluster.topology import Cluster
from tools.support.gateway import assistant, connect, user
from tools.support.models import SMOLLM2


async def two_turns(*, session, question, **_):
    messages = [user(question)]
    async with AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as client:
        for _ in range(2):
            reply = await client.chat.completions.create(model="policy", messages=messages)
            messages += [assistant(reply.choices[0].message.content), user("Why?")]
    return TaskResult(reward=1.0, finished=True)


async def rows_of_a_batch(cluster):
    samples = [{"question": "Name a colour."}, {"question": "Name a river."}]
    async with GatewayClient(cluster.url, cluster.key("GATEWAY_ADMIN_KEY")) as gateway:
        batch = await gateway.run_batch(samples, two_turns, n=3, sampling={"max_tokens": 6})
    assert [episode.status for episode in batch.episodes] == ["ok"] * 6
    rows = [row for episode in batch.episodes for row in episode.trajectories]
    assert [row.num_turns for row in rows] == [2] * 6
    return rows


def versions(rows):
    return {span.version for row in rows for turn in row.turns for span in turn.weight_versions}


def save_changed_model(folder):
    source = Path(checkpoint_folder(SMOLLM2))
    folder.mkdir()
    for path in source.glob("*.json"):
        shutil.copy(path, folder)
    weights = load_file(source / "model.safetensors")
    weights["model.norm.weight"] *= 0.8
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


async def test_a_batch_then_new_weights_then_another_batch(tmp_path):
    torch.set_num_threads(1)
    checkpoint = save_changed_model(tmp_path / "step-1")
    update = ("POST", "/update_weights_from_disk", {"model_path": checkpoint, "weight_version": "step-1"})
    async with Cluster(tmp_path) as cluster:
        engine_url = await cluster.start_cpu_engine("--model", SMOLLM2, "--threads", 1)
        await cluster.start([engine_url])
        before = await rows_of_a_batch(cluster)
        async with connect(engine_url) as engine:
            assert (await engine.request(*update, key=cluster.key("ENGINE_API_KEY"))).status == 401
            assert (await engine.request(*update, key=cluster.key("ENGINE_ADMIN_API_KEY"))).json["success"]
        after = await rows_of_a_batch(cluster)

    assert (versions(before), versions(after)) == ({"default"}, {"step-1"})
    assert largest_logprob_gap(SMOLLM2, before) < 1e-3
    assert largest_logprob_gap(checkpoint, after) < 1e-3
    assert largest_logprob_gap(SMOLLM2, after) > 0.1
