"""One run: a cluster, agents, faults, and then everyone's evidence."""

import asyncio
import sys
import time
from dataclasses import dataclass
from subprocess import PIPE

import msgspec

from client_sdk import Batch
from tools.chaos.checker import check
from tools.chaos.engine import MODEL
from tools.chaos.evidence import TURNS, Receipt, read_journal
from tools.chaos.failover import Follower
from tools.chaos.faults import Faults
from tools.cluster.service import ROOT, answers
from tools.cluster.topology import Cluster
from tools.support.gateway import tokenizer_of
from tools.support.link import Link
from tools.support.models import model_folder
from tools.support.processes import free_port

SESSIONS_A_PROCESS = 250


@dataclass
class Outcome:
    episodes: list
    receipts: list
    steps: list
    faults: Faults
    began: float
    seconds: float

    @property
    def rows(self):
        return {episode.session_id: episode.trajectories for episode in self.episodes}

    def verdict(self):
        tokenizer = tokenizer_of(MODEL)
        return check(self.rows, self.receipts, self.steps, lambda ids: tokenizer.decode(ids, False))


async def run_chaos(folder, sessions, *, redis_away_seconds, limit_seconds):
    async with (
        asyncio.timeout(limit_seconds),
        Cluster(folder) as cluster,
        Link(cluster.redis_port) as address,
    ):
        # Slow enough for two cores to keep nearly every session in an engine at all times.
        reply_seconds = max(3, sessions / 75)
        kinds = enumerate(["good", "good", "bad"], 1)
        engines = dict([await _start_engine(cluster, number, kind, reply_seconds) for number, kind in kinds])
        urls = [engine.url for engine in engines]
        await cluster.start(urls, "--model", model_folder(MODEL), redis_via=address.port)
        follower = Follower(cluster, address)
        await follower.start()
        began, receipts = time.time(), []
        async with asyncio.TaskGroup() as tasks:
            faults = Faults(cluster, follower, engines, tasks, redis_away_seconds)
            striking = tasks.create_task(faults.strike(lambda: len(receipts) / (sessions * TURNS)))
            episodes = await _run_agents(cluster, sessions, receipts)
            seconds = time.time() - began
            striking.cancel()
    steps = [step for journal in engines.values() for step in read_journal(journal)]
    return Outcome(episodes, receipts, steps, faults, began, seconds)


async def _start_engine(cluster, number, kind, reply_seconds):
    port, journal = free_port(), cluster.folder / f"engine-{number}.jsonl"
    url, key_file = f"http://127.0.0.1:{port}", cluster.folder / "keys/ENGINE_API_KEY"
    command = [sys.executable, "-m", "tools.chaos.engine", kind, journal, port, key_file, reply_seconds]
    engine = cluster.service(f"engine-{number}", command, answers(f"{url}/health"), url=url)
    await engine.start()
    return engine, journal


async def _run_agents(cluster, sessions, receipts):
    log_path, key_file = cluster.folder / "agents.log", cluster.folder / "keys/GATEWAY_ADMIN_KEY"

    async def run_process(count, batch_file, log):
        command = [sys.executable, "-m", "tools.chaos.agents", cluster.url, key_file, str(count), batch_file]
        process = await asyncio.create_subprocess_exec(*command, stdout=PIPE, stderr=log, cwd=ROOT)
        try:
            async for line in process.stdout:
                receipts.append(msgspec.json.decode(line, type=Receipt))
            assert await process.wait() == 0, f"The agents crashed; see {log_path}"
        finally:
            if process.returncode is None:
                process.kill()

    counts = {
        cluster.folder / f"episodes-{start}.jsonl": min(SESSIONS_A_PROCESS, sessions - start)
        for start in range(0, sessions, SESSIONS_A_PROCESS)
    }
    with log_path.open("ab") as log:
        async with asyncio.TaskGroup() as processes:
            for batch_file, count in counts.items():
                processes.create_task(run_process(count, batch_file, log))
    return [episode for batch_file in counts for episode in Batch.load(batch_file).episodes]
