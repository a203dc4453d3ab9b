"""The processes under test, and the check that a fast answer is a right one."""

import asyncio
import json
import subprocess
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

import aiohttp
import msgspec
import numpy as np

from benchmarks.engine import seal
from benchmarks.load import Target
from benchmarks.workloads import MIXTURE, MODEL, decode
from client_sdk.records import SessionRows
from tools.support.models import model_folder
from tools.support.processes import ServeProcess, free_port
from tools.support.redis_server import RedisServer


@dataclass
class Stack:
    http: aiohttp.ClientSession
    cleanups: AsyncExitStack
    engine_url: str
    redis: RedisServer

    async def relay(self):
        return await self._baseline("relay", self.engine_url)

    async def floor(self):
        return await self._baseline("floor", self.engine_url, self.redis.url)

    async def _baseline(self, name, *arguments):
        port = free_port()
        process = await self.cleanups.enter_async_context(_module(f"benchmarks.{name}", port, *arguments))
        return Target(name, [f"http://127.0.0.1:{port}/sessions/{{session}}/v1"], [process.pid])

    async def gateway(self, name="rollout-gateway", replicas=1, folder=None, flags=()):
        model = folder or model_folder(MODEL)
        flags = ["--model", model, "--engine", self.engine_url, "--redis", self.redis.url, *flags]
        started = [await self.cleanups.enter_async_context(ServeProcess(*flags)) for _ in range(replicas)]
        urls = [f"{replica.url}/sessions/{{session}}/v1" for replica in started]
        pids = [replica.process.pid for replica in started]
        return Target(name, urls, pids, f"{started[0].url}/sessions", [self.redis.process.pid])

    async def plan(self, workload, *, delay=0.0, incremental=True, gathers=True):
        """Tells the engine what to answer from now on."""
        text, arguments = workload.reply()
        call = {
            "id": "call_0",
            "type": "function",
            "function": {"name": "bash", "arguments": json.dumps(arguments)},
        }
        message = {"role": "assistant", "content": text} | ({"tool_calls": [call]} if arguments else {})
        plan = {"ids": workload.reply_ids(), "message": message, "delay": delay}
        plan |= {"incremental": incremental, "gathers": gathers}
        async with self.http.post(f"{self.engine_url}/plan", json=plan) as response:
            response.raise_for_status()

    async def engine_seconds(self):
        async with self.http.get(f"{self.engine_url}/timings") as response:
            return await response.json()

    async def engine_requests(self):
        async with self.http.get(f"{self.engine_url}/v1/loads") as response:
            return (await response.json())["loads"][0]["num_running_reqs"]

    def stored_bytes(self):
        with self.redis.client() as client:
            return sum(client.memory_usage(key, samples=0) for key in client.scan_iter())

    async def collect(self, run):
        """Finalizes, checks and deletes a run's sessions. Gives the seconds and the tokens of each."""
        results = []
        for agent in run.agents:
            url = f"{run.target.create_url}/{agent.session}"
            began = time.perf_counter()
            async with self.http.post(
                f"{url}/finalize", headers={"Accept": "application/msgpack"}
            ) as response:
                packed = msgspec.msgpack.decode(await response.read(), type=SessionRows)
            [row] = [row.unpack(packed.blobs) for row in packed.trajectories]
            results.append((time.perf_counter() - began, len(row.prompt_ids) + len(row.response_ids)))
            check_row(row, agent)
            (await self.http.delete(url)).release()
        return results


def check_row(row, agent):
    ids, reply, offset = row.prompt_ids + row.response_ids, agent.workload.reply_ids(), len(row.prompt_ids)
    assert sum(row.response_mask) == len(reply) * len(agent.latencies), "tokens are lost"
    spelled, done = bytearray(b"["), 0
    for turn in row.turns:
        assert row.response_ids[turn.start : turn.end] == reply, "a reply has other ids"
        spelled += b"," * bool(done) + msgspec.json.encode(ids[done : offset + turn.start])[1:-1]
        done = offset + turn.start
        assert row.response_logprobs[turn.start] == seal(spelled + b"]"), "the engine saw other ids"
    if "routed_experts" in agent.target.options.get("record", ()):
        assert np.array_equal(row.routed_experts, MIXTURE.route(ids)), "a token has other experts"
    text, position = decode(ids), 0
    for message in agent.messages[:-1]:
        position = text.index(message["content"], position)


@asynccontextmanager
async def _module(name, port, *arguments):
    process = subprocess.Popen([sys.executable, "-m", name, str(port), *arguments])
    try:
        while True:
            assert process.poll() is None, f"{name} did not start"
            with suppress(ConnectionError):
                (await asyncio.open_connection("127.0.0.1", port))[1].close()
                break
            await asyncio.sleep(0.05)
        yield process
    finally:
        process.kill()
        process.wait()


@asynccontextmanager
async def start_stack(engine_port=None):
    port = engine_port or free_port()
    async with AsyncExitStack() as cleanups:
        await cleanups.enter_async_context(_module("benchmarks.engine", port))
        redis = cleanups.enter_context(RedisServer())
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)
        http = await cleanups.enter_async_context(
            aiohttp.ClientSession(connector=connector, read_bufsize=2**20)
        )
        yield Stack(http, cleanups, f"http://127.0.0.1:{port}", redis)
