"""A game with a side question at each move. Each question is a row that holds the whole game before it."""

import asyncio
import json
import os
import sys
import time
import zlib
from types import SimpleNamespace

import aiohttp
import msgspec
import psutil

from benchmarks.load import JSON, cpu_seconds
from benchmarks.peak import Peak
from benchmarks.stack import check_row
from benchmarks.workloads import WORKLOADS
from client_sdk import GatewayClient, TaskResult
from client_sdk.records import PackedRow

WORKLOAD = WORKLOADS["short"]
AT_ONCE = 8
FORMS = {"tree": "form=tree&select=used", "tree of main": "form=tree&select=main", "rows": ""}


async def play(http, base_url, moves):
    """Gives the main line, as `check_row` takes an agent."""

    async def ask(messages):
        body = msgspec.json.encode({"model": "policy", "messages": messages})
        async with http.post(f"{base_url}/chat/completions", data=body, headers=JSON) as response:
            assert response.status == 200, await response.text()
            return msgspec.json.decode(await response.read())["choices"][0]["message"]

    messages = [{"role": "system", "content": "Play."}]
    for move in range(moves):
        await ask([*messages, {"role": "user", "content": "Who leads?"}])
        messages.append({"role": "user", "content": f"Move {move}."})
        messages.append(await ask(messages))
    target = SimpleNamespace(options={})
    return SimpleNamespace(workload=WORKLOAD, messages=messages, latencies=range(moves), target=target)


async def game(stack, targets, sizes=(100, 1000)):
    """Ten times 1,000 moves is past a session's limits, so that is the larger size."""
    await stack.plan(WORKLOAD)
    url, figures = targets[0].create_url.removesuffix("/sessions"), {}
    async with GatewayClient(url) as gateway:
        for moves in sizes:
            async with gateway.session() as session:
                agent = await play(stack.http, session.base_url, moves)
                check_row(*await gateway.finalize(session, select="main"), agent)
                for form, query in FORMS.items():
                    path = f"/{session.session_id}/finalize?{query}"
                    figures[f"{moves} moves, {form}"] = await _in_a_replica(stack, path, agent)
            for select in ("used", "main"):
                figures[f"{moves} moves, SDK, {select}"] = await _in_a_trainer(url, moves, select)
    return figures


class _Answer(msgspec.Struct):
    trajectories: list[msgspec.Raw] = []
    leaves: list[msgspec.Raw] = []


async def _in_a_replica(stack, path, agent):
    """In a new one, which has no freed memory to use again. Finalize is repeatable, and shares no work."""
    replica = await stack.gateway()

    async def finalize(take):
        async with stack.http.post(
            replica.create_url + path, headers={"Accept": "application/msgpack"}
        ) as got:
            assert got.status == 200, await got.text()
            checksum = 0
            async for chunk in got.content.iter_any():
                checksum = zlib.crc32(chunk, checksum)
                take(chunk)
            return checksum

    peak, cpu, body = Peak(replica.pids[0]), cpu_seconds(replica.pids), bytearray()
    checksum = await finalize(body.extend)
    figures = {
        "wire_mb": len(body) / 1e6,
        "replica_cpu_s": cpu_seconds(replica.pids) - cpu,
        "replica_peak_mb": peak.growth() / 1e6,
    }
    answer = msgspec.msgpack.decode(body, type=_Answer)
    assert len(answer.trajectories or answer.leaves) in (1, len(agent.latencies) + 1), "rows are lost"
    if answer.trajectories:
        check_row(msgspec.msgpack.decode(answer.trajectories[0], type=PackedRow).unpack(), agent)
    checksums = await asyncio.gather(*(finalize(len) for _ in range(AT_ONCE)))
    assert set(checksums) == {checksum}, "an answer differs"
    figures[f"replica_peak_mb_of_{AT_ONCE}"] = peak.growth() / 1e6
    psutil.Process(replica.pids[0]).terminate()
    return figures


async def _in_a_trainer(url, moves, select):
    command = sys.executable, "-m", __name__, url, str(moves), select
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    output, _ = await process.communicate()
    assert process.returncode == 0, "the trainer failed"
    return json.loads(output)


async def _train(url, moves, select):
    """From the agent's end on: finalize, scoring, advantages, the batch and its summary."""
    ended = SimpleNamespace()

    async def runner(*, session):
        async with aiohttp.ClientSession() as http:
            ended.agent = await play(http, session.base_url, moves)
        ended.peak, ended.cpu = Peak(os.getpid()), time.process_time()
        return TaskResult(reward=1.0)

    async with GatewayClient(url) as gateway:
        batch = await gateway.run_batch([{}], runner, select=select, timeout=None)
    summary = batch.summary()
    figures = {"sdk_cpu_s": time.process_time() - ended.cpu, "sdk_peak_mb": ended.peak.growth() / 1e6}
    sampled = 2 * moves * len(WORKLOAD.reply_ids())
    assert summary["tokens/trained"] + summary["tokens/dropped"] == sampled, "tokens are lost"
    assert summary["rows"] == (1 if select == "main" else moves + 1), "rows are lost"
    check_row(batch.episodes[0].main, ended.agent)
    return figures


if __name__ == "__main__":
    print(json.dumps(asyncio.run(_train(sys.argv[1], int(sys.argv[2]), sys.argv[3]))))
