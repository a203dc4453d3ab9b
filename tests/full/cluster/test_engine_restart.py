"""The only engine, with a real model, is killed after a weight update and is back a minute later."""

import asyncio
from functools import partial

import torch
from openai import AsyncOpenAI

from client_sdk import GatewayClient, TaskResult
from client_sdk.export import WeightKeeper
from gateway_service.local_engine.scoring import largest_logprob_gap
from tests.full.cluster.test_weight_update import save_changed_model, versions
from tools.cluster.topology import Cluster
from tools.support.gateway import assistant, user
from tools.support.models import SMOLLM2

EPISODES, TURNS, AWAY_SECONDS = 100, 3, 60


async def converse(replies, *, session, sample_index):
    """The stock client, and no retries but its own. Every second agent streams."""
    messages = [user(f"Tell me about the number {sample_index}.")]
    async with AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as client:
        for _ in range(TURNS):
            if sample_index % 2:
                chunks = await client.chat.completions.create(model="policy", messages=messages, stream=True)
                text = "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])
            else:
                reply = await client.chat.completions.create(model="policy", messages=messages)
                text = reply.choices[0].message.content
            replies.append(text)
            messages += [assistant(text), user("Why?")]
    return TaskResult(reward=1.0)


async def restart(engine, replies):
    while len(replies) < EPISODES // 2:
        await asyncio.sleep(0.01)
    engine.kill()
    await asyncio.sleep(AWAY_SECONDS)
    await engine.start()


async def test_none_of_100_episodes_is_lost_or_sampled_from_the_first_weights(tmp_path):
    torch.set_num_threads(1)
    checkpoint, replies = save_changed_model(tmp_path / "step-1"), []
    async with Cluster(tmp_path) as cluster:
        engine_url = await cluster.start_cpu_engine("--model", SMOLLM2, "--threads", 1)
        await cluster.start([engine_url])
        keys = {"admin_key": cluster.key("ENGINE_ADMIN_API_KEY"), "api_key": cluster.key("ENGINE_API_KEY")}
        with WeightKeeper(engine_url, **keys) as keeper:
            await asyncio.to_thread(keeper.push, checkpoint, "step-1")
            async with (
                GatewayClient(cluster.url, cluster.key("GATEWAY_ADMIN_KEY")) as gateway,
                asyncio.TaskGroup() as tasks,
            ):
                tasks.create_task(restart(cluster.engine, replies))
                batch = await gateway.run_batch(
                    [{}] * EPISODES,
                    partial(converse, replies),
                    concurrency=EPISODES,
                    retries=0,
                    sampling={"max_tokens": 8},
                    weight_version="step-1",
                )

    assert [(episode.status, episode.error) for episode in batch.episodes] == [("ok", None)] * EPISODES
    rows = [row for episode in batch.episodes for row in episode.trajectories]
    assert [row.num_turns for row in rows] == [TURNS] * EPISODES
    waited = [any("waited_for_engine" in turn.notes for turn in row.turns) for row in rows]
    assert min(sum(waited[::2]), sum(waited[1::2])) > EPISODES // 4
    assert versions(rows) == {"step-1"}
    assert largest_logprob_gap(checkpoint, rows) < 1e-3
