"""Runs the agents in processes of their own, and gathers their receipts."""

import asyncio
import sys
import time
from subprocess import PIPE

import msgspec

from client_sdk import Batch
from tools.chaos.evidence import Receipt
from tools.cluster.service import ROOT

SESSIONS_A_PROCESS = 250
IN_TRANSIT_SECONDS = 1


class Crowd:
    def __init__(self, cluster, sessions):
        self._url, self._folder, self._sessions = cluster.url, cluster.folder, sessions
        self._end_file, self._log = cluster.folder / "end", cluster.folder / "agents.log"
        self.receipts = []

    async def run(self, weight_version):
        """Gives the episodes, once they have been told to end."""
        counts = {
            self._folder / f"episodes-{start}.jsonl": min(SESSIONS_A_PROCESS, self._sessions - start)
            for start in range(0, self._sessions, SESSIONS_A_PROCESS)
        }
        async with asyncio.TaskGroup() as processes:
            for batch_file, count in counts.items():
                processes.create_task(self._run_process(count, batch_file, weight_version))
        return [episode for batch_file in counts for episode in Batch.load(batch_file).episodes]

    def end(self):
        """Each agent's next reply is its last."""
        self._end_file.touch()

    async def receive(self, replies_an_agent):
        wanted = len(self.receipts) + replies_an_agent * self._sessions
        while len(self.receipts) < wanted:
            await asyncio.sleep(0.02)

    async def all_receive(self, since, limit):
        """Waits, for at most `limit` seconds, until each agent has a reply sent after `since`."""
        deadline, since = time.time() + limit, since + IN_TRANSIT_SECONDS
        while time.time() < deadline:
            if len({one.session_id for one in self.receipts if one.ended > since}) == self._sessions:
                return
            await asyncio.sleep(0.1)

    async def _run_process(self, count, batch_file, weight_version):
        key_file = self._folder / "keys/GATEWAY_ADMIN_KEY"
        arguments = [self._url, key_file, str(count), batch_file, self._end_file, weight_version or ""]
        with self._log.open("ab") as log:
            process = await asyncio.create_subprocess_exec(
                sys.executable, "-m", "tools.chaos.agents", *arguments, stdout=PIPE, stderr=log, cwd=ROOT
            )
        try:
            async for line in process.stdout:
                self.receipts.append(msgspec.json.decode(line, type=Receipt))
            assert await process.wait() == 0, f"The agents crashed; see {self._log}"
        finally:
            if process.returncode is None:
                process.kill()
