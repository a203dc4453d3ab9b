"""A Harbor environment made of Linux namespaces, with a root of its own and this machine's programs.

A task's `environment/` is copied to that root. It keeps trials apart, and is no defence against an attacker.
"""

import asyncio
import shutil
import sys
from asyncio.subprocess import DEVNULL, PIPE
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import ClassVar

import psutil
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities

SHARED = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", sys.base_prefix, sys.prefix]
OWN = ["app", "tmp", "home/agent", "proc", "dev", "logs/agent", "logs/verifier", "logs/artifacts"]
VARIABLES = {
    "PATH": f"/programs:{sys.prefix}/bin:/usr/bin:/bin",
    "HOME": "/home/agent",
    "LANG": "C.UTF-8",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}
# The first process of the namespace. All others end with it, and it ends when its input does.
FIRST_PROCESS = """
set -e
root=$1; shift
for folder; do
    [ -d "$folder" ] || continue
    mkdir -p "$root$folder"
    mount --rbind "$folder" "$root$folder"
    mount -o remount,bind,ro "$root$folder"
done
mount --rbind /dev "$root/dev"
exec unshare --root="$root" --wd=/app sh -c 'echo ready; exec cat'
"""


class Sandbox(BaseEnvironment):
    before: ClassVar = {}
    """By `start`, `stop`, `download_dir` or words in a command: what to await first.

    That may raise, or give a command's result in its place.
    """
    started: ClassVar = []

    def __init__(self, *arguments, folder, own_network=False, **options):
        super().__init__(*arguments, **options)
        self.root = Path(folder, self.session_id)
        self._own_network = own_network
        self._holder = None

    @staticmethod
    def type():
        return "namespaces"

    @property
    def capabilities(self):
        return EnvironmentCapabilities()

    def _validate_definition(self):
        pass

    async def start(self, force_build):
        self.started.append(self)
        for name in OWN:
            (self.root / name).mkdir(parents=True)
        await self._interfere("start")
        shutil.copytree(self.environment_dir, self.root, dirs_exist_ok=True)
        self._holder = await asyncio.create_subprocess_exec(
            *("unshare", "--mount", "--pid", "--fork", *["--net"] * self._own_network),
            *("sh", "-c", FIRST_PROCESS, "sh", self.root, *SHARED),
            stdin=PIPE,
            stdout=PIPE,
            start_new_session=True,
        )
        assert await self._holder.stdout.readline() == b"ready\n"
        (self._first,) = psutil.Process(self._holder.pid).children()

    async def stop(self, delete):
        await self._interfere("stop")
        await self.kill()
        shutil.rmtree(self.root, ignore_errors=True)

    async def kill(self):
        if self._holder is not None:
            self._holder.stdin.close()
            await self._holder.wait()

    async def exec(self, command, cwd=None, env=None, timeout_sec=None, user=None):
        if result := await self._interfere(command):
            return result
        variables = [f"{name}={value}" for name, value in (VARIABLES | (self._merge_env(env) or {})).items()]
        if self._holder is None or self._holder.returncode is not None:
            return ExecResult(return_code=1, stdout="", stderr="The sandbox is not running")
        # Files, since tmux would hold a pipe open. As with Docker, a cancelled command runs on inside.
        with TemporaryFile() as stdout, TemporaryFile() as stderr:
            process = await asyncio.create_subprocess_exec(
                *("nsenter", "--target", str(self._first.pid), "--mount", "--pid", "--net", "--root", "--wd"),
                *("env", "-i", "--chdir", cwd or "/app", *variables, "bash", "-c", command),
                stdin=DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
            status = await asyncio.wait_for(process.wait(), timeout_sec)
            return ExecResult(return_code=status, stdout=_text(stdout), stderr=_text(stderr))

    async def upload_file(self, source_path, target_path):
        self._outside(target_path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source_path, self._outside(target_path))

    async def upload_dir(self, source_dir, target_dir):
        shutil.copytree(source_dir, self._outside(target_dir), dirs_exist_ok=True)

    async def download_file(self, source_path, target_path):
        shutil.copy(self._outside(source_path), target_path)

    async def download_dir(self, source_dir, target_dir):
        await self._interfere("download_dir")
        with suppress(shutil.Error):
            shutil.copytree(self._outside(source_dir), target_dir, dirs_exist_ok=True)

    def _outside(self, path):
        return self.root / str(path).lstrip("/")

    async def _interfere(self, step):
        for words, action in list(self.before.items()):
            applies = words == step or (words not in ("start", "stop") and words in step)
            if applies and (result := await action(self)):
                return result
        return None


def _text(file):
    file.seek(0)
    return file.read().decode(errors="replace")
