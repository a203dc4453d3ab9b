"""One run: a cluster, agents, faults, and then everyone's evidence."""

import asyncio
import sys
import time
from dataclasses import dataclass
from subprocess import PIPE

import msgspec

from client_sdk import GatewayClient
from client_sdk.records import Session
from tools.chaos.checker import check
from tools.chaos.engine import MODEL
from tools.chaos.evidence import Receipt, read_journal
from tools.chaos.faults import Faults
from tools.cluster.service import ROOT, answers
from tools.cluster.topology import Cluster
from tools.support.gateway import connect, tokenizer_of
from tools.support.models import model_folder
from tools.support.processes import free_port

TURNS = 10
SESSIONS_A_PROCESS = 250


@dataclass
class Outcome:
    rows: dict
    receipts: list
    steps: list
    faults: Faults
    began: float
    seconds: float

    def verdict(self):
        tokenizer = tokenizer_of(MODEL)
        return check(self.rows, self.receipts, self.steps, lambda ids: tokenizer.decode(ids, False))


async def run_chaos(folder, sessions, *, redis_away_seconds, limit_seconds):
    async with asyncio.timeout(limit_seconds), Cluster(folder) as cluster:
        # Slow enough for two cores to keep nearly every session in an engine at all times.
        reply_seconds = max(3, sessions / 75)
        engines = dict([await _start_engine(cluster, number, reply_seconds) for number in (1, 2)])
        await cluster.start([engine.url for engine in engines], "--model", model_folder(MODEL))
        opened = await _open_sessions(cluster, sessions)
        began, receipts = time.time(), []
        async with asyncio.TaskGroup() as tasks:
            faults = Faults(cluster, engines, tasks, redis_away_seconds)
            striking = tasks.create_task(faults.strike(lambda: len(receipts) / (sessions * TURNS)))
            await _run_agents(opened, receipts, folder / "agents.log")
            seconds = time.time() - began
            striking.cancel()
        async with GatewayClient(cluster.url, cluster.key("GATEWAY_ADMIN_KEY")) as gateway:
            rows = {session.session_id: await gateway.finalize(session, select="all") for session in opened}
    steps = [step for journal in engines.values() for step in read_journal(journal)]
    return Outcome(rows, receipts, steps, faults, began, seconds)


async def _start_engine(cluster, number, reply_seconds):
    port, journal = free_port(), cluster.folder / f"engine-{number}.jsonl"
    url, key_file = f"http://127.0.0.1:{port}", cluster.folder / "keys/ENGINE_API_KEY"
    command = [sys.executable, "-m", "tools.chaos.engine", journal, port, key_file, reply_seconds]
    engine = cluster.service(f"engine-{number}", command, answers(f"{url}/health"), url=url)
    await engine.start()
    return engine, journal


async def _open_sessions(cluster, count):
    async with connect(cluster.url, admin_key=cluster.key("GATEWAY_ADMIN_KEY")) as gateway:
        return [Session(**(await gateway.request("POST", "/sessions", {})).json) for _ in range(count)]


async def _run_agents(sessions, receipts, log_path):
    async def run_process(share, log):
        command = [sys.executable, "-m", "tools.chaos.agents", str(TURNS)]
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=log, cwd=ROOT
        )
        try:
            process.stdin.write(msgspec.json.encode(share))
            process.stdin.close()
            async for line in process.stdout:
                receipts.append(msgspec.json.decode(line, type=Receipt))
            assert await process.wait() == 0, f"The agents crashed; see {log_path}"
        finally:
            if process.returncode is None:
                process.kill()

    with log_path.open("ab") as log:
        async with asyncio.TaskGroup() as processes:
            for start in range(0, len(sessions), SESSIONS_A_PROCESS):
                processes.create_task(run_process(sessions[start : start + SESSIONS_A_PROCESS], log))
