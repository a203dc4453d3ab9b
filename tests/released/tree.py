"""The released code, taken out of git's history and run in child processes.

async with released_replica(engine, *flags) as replica:    # a gateway, as `start_gateway` gives one
output = await released_python("script.py", *arguments)    # the script imports the released `client_sdk`
"""

import asyncio
import atexit
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

from tools.support.gateway import connect
from tools.support.processes import ServeProcess

RELEASE = "4ad536e"
PACKAGES = ["client_sdk", "gateway_service"]


def released_tree(commit=RELEASE):
    return _extracted(commit)


@cache
def _extracted(commit):
    command = ["git", "archive", commit, *PACKAGES]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    assert not archive.returncode, (
        f"These tests need the commit {commit}. In a shallow clone, run: git fetch --unshallow\n"
        f"{archive.stderr.decode()}"
    )
    folder = Path(tempfile.mkdtemp(prefix="released-"))
    atexit.register(shutil.rmtree, folder)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def released_variables(commit=RELEASE):
    """Without the second, Python would put the working folder first, and find today's packages in it."""
    return {"PYTHONPATH": str(released_tree(commit)), "PYTHONSAFEPATH": "1"}


async def released_python(*arguments):
    command, env = [sys.executable, *map(str, arguments)], os.environ | released_variables()
    done = await asyncio.to_thread(
        subprocess.run, command, env=env, capture_output=True, text=True, timeout=300
    )
    assert not done.returncode, done.stderr
    return done.stdout


@asynccontextmanager
async def released_replica(engine, *flags, model="smollm2", commit=RELEASE):
    """`flags` are those of `serve`, and `model` names the tokenizer for the test's own use."""
    async with (
        ServeProcess("--engine", engine.url, *flags, env=released_variables(commit)) as process,
        connect(process.url, engine, model) as replica,
    ):
        yield replica
