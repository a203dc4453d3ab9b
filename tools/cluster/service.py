"""One long-running process of the cluster."""

import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

import aiohttp

ROOT = Path(__file__).parents[2]
PATH = os.pathsep.join([str(Path(sys.executable).parent), str(ROOT / ".venv-tools/bin"), os.environ["PATH"]])
START_SECONDS = 600


def tool(name):
    path = shutil.which(name, path=PATH)
    assert path, f"{name} is not on the PATH. Run: deploy/install-tools.sh {name}"
    return path


def answers(url):
    async def probe():
        try:
            async with aiohttp.request("GET", url, timeout=aiohttp.ClientTimeout(10)) as response:
                return response.status == 200
        except (aiohttp.ClientError, TimeoutError):
            return False

    return probe


class Service:
    """Can be started again after it has ended. `is_healthy` is an async function."""

    def __init__(self, log, command, is_healthy, *, url=None, env=None):
        self.log, self.url, self.name = log, url, log.stem
        self._command, self.is_healthy = list(map(str, command)), is_healthy
        self._env = os.environ | {"PATH": PATH} | (env or {})
        self.process = None

    async def start(self):
        with self.log.open("ab") as log:
            earlier_bytes = log.tell()
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log, env=self._env, cwd=ROOT)
        async with asyncio.timeout(START_SECONDS):
            while not await self.is_healthy():
                if self.process.poll() is not None:
                    said = self.log.read_bytes()[earlier_bytes:].decode(errors="replace")
                    raise ChildProcessError(f"{self.name} did not start:\n{said[-2000:]}")
                await asyncio.sleep(0.05)

    async def terminate(self):
        """Gives the exit status."""
        self.process.terminate()
        while self.process.poll() is None:
            await asyncio.sleep(0.05)
        return self.process.returncode

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
