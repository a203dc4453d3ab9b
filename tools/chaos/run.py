"""One run: a cluster, agents, faults, and then everyone's evidence."""

import asyncio
import sys
import time
from dataclasses import dataclass
from functools import partial

from client_sdk.labels import FIRST_LABEL
from tools.chaos.checker import check
from tools.chaos.crowd import Crowd
from tools.chaos.engine import MODEL
from tools.chaos.evidence import journal_of, read_journal
from tools.chaos.failover import Follower
from tools.chaos.faults import Faults
from tools.chaos.trainer import Trainer
from tools.cluster.service import answers
from tools.cluster.topology import Cluster
from tools.support.gateway import tokenizer_of
from tools.support.link import Link
from tools.support.models import model_folder
from tools.support.processes import free_port


@dataclass
class Outcome:
    episodes: list
    receipts: list
    steps: list
    hits: list
    """Each fault that struck, and how many turns it hit."""
    faults_to_come: int
    silences: list
    left_behind: dict
    began: float
    seconds: float

    @property
    def rows(self):
        return {episode.session_id: episode.trajectories for episode in self.episodes}

    def verdict(self):
        decode = partial(tokenizer_of(MODEL).decode, skip_special_tokens=False)
        return check(self.rows, self.receipts, self.steps, self.left_behind, decode)


async def run_chaos(folder, sessions, absences, *, limit_seconds, any_weights=False):
    """It must run under tools/cluster/isolate."""
    async with (
        asyncio.timeout(limit_seconds),
        Cluster(folder, own_networks=True) as cluster,
        Link(cluster.redis_port) as address,
    ):
        # Slow enough for two cores to keep nearly every session in an engine at all times.
        reply_seconds = max(2, sessions / 75)
        kinds = enumerate(["good", "good", "bad"], 1)
        engines = [await _start_engine(cluster, number, kind, reply_seconds) for number, kind in kinds]
        urls = [engine.url for engine in engines]
        await cluster.start(urls, "--model", model_folder(MODEL), redis_via=address.port)
        follower = Follower(cluster, address)
        await follower.start()
        began, agents = time.time(), Crowd(cluster, sessions)
        async with (
            Trainer(urls, cluster.key("ENGINE_API_KEY"), folder) as trainer,
            asyncio.TaskGroup() as tasks,
        ):
            faults = Faults(cluster, follower, engines, trainer, agents, tasks, absences)
            striking = tasks.create_task(faults.strike())
            episodes = await agents.run(None if any_weights else FIRST_LABEL)
            seconds = time.time() - began
            striking.cancel()
    steps = [step for engine in engines for step in read_journal(journal_of(engine))]
    return Outcome(
        episodes=episodes,
        receipts=agents.receipts,
        steps=steps,
        hits=[(fault, fault.count_hits(steps)) for fault in faults.struck],
        faults_to_come=len(faults.to_come),
        silences=faults.silences,
        left_behind=trainer.left_behind,
        began=began,
        seconds=seconds,
    )


async def _start_engine(cluster, number, kind, reply_seconds):
    port, journal = free_port(), cluster.folder / f"engine-{number}.jsonl"
    url, key_file = f"http://127.0.0.1:{port}", cluster.folder / "keys/ENGINE_API_KEY"
    command = [sys.executable, "-m", "tools.chaos.engine", kind, journal, port, key_file, reply_seconds]
    engine = cluster.service(f"engine-{number}", command, answers(f"{url}/health"), url=url)
    await engine.start()
    return engine
