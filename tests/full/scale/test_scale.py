"""4,096 episodes, 1,024 of them at once, from this process. The gateway is another."""

import asyncio
import resource
import time

import psutil

from client_sdk import Batch, GatewayClient, TaskResult
from tests.sdk.agents import chat, user
from tools.support.gateway import tokenizer_of, trained_ids
from tools.support.models import model_folder
from tools.support.processes import ServeProcess
from tools.support.scripted_engine import ScriptedEngine

SAMPLES, REPEATS, CONCURRENCY = 512, 8, 1024


async def test_4096_episodes_at_concurrency_1024(redis_url, tmp_path):
    tokenizer, together = tokenizer_of("smollm2"), asyncio.Barrier(CONCURRENCY)

    def reply_ids(name):
        return tokenizer.encode(f"{name}<|im_end|>", add_special_tokens=False).ids

    async def script(body):
        """Answers only once 1,024 requests are waiting, each with the name that its agent gave."""
        await together.wait()
        return reply_ids(tokenizer.decode(body["input_ids"]).split("#")[1])

    async def runner(*, session, sample_index, repeat_index):
        opening = user(f"#{sample_index} {repeat_index}#")
        await chat(session, opening, await chat(session, opening), user("Again"))
        return TaskResult(repeat_index % 2)

    async with ScriptedEngine(script=script, keep_log=False) as engine:
        flags = ("--model", model_folder("smollm2"), "--engine", engine.url, "--redis", redis_url)
        async with ServeProcess(*flags) as gateway, GatewayClient(gateway.url) as client:
            # The usual limit of a login shell.
            resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
            started, cpu = time.monotonic(), time.process_time()
            batch = await client.run_batch(
                [{}] * SAMPLES, runner, n=REPEATS, concurrency=CONCURRENCY, timeout=900
            )
            print(
                f"\n{time.monotonic() - started:.1f} s; {time.process_time() - cpu:.1f} s of CPU and "
                f"{psutil.Process().memory_info().rss / 2**20:.0f} MiB for the SDK, the agents and the engine"
            )
            assert await client.list_sessions() == []

    assert [episode.error for episode in batch.episodes] == [None] * SAMPLES * REPEATS
    for index, episode in enumerate(batch.episodes):
        (row,), (sample, repeat) = episode.trajectories, divmod(index, REPEATS)
        assert trained_ids(row) == 2 * reply_ids(f"{sample} {repeat}")
        assert episode.advantage == repeat % 2 - 0.5
    batch.save(tmp_path / "batch.jsonl")
    assert Batch.load(tmp_path / "batch.jsonl") == batch
