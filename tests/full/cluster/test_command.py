"""`make cluster`, as a person runs it."""

import asyncio
import os
import signal
import sys
from subprocess import PIPE

import psutil

from tools.cluster.service import ROOT
from tools.support.gateway import connect, user
from tools.support.models import model_folder
from tools.support.processes import free_port
from tools.support.scripted_engine import ScriptedEngine


async def cluster(folder, port, *flags, **env):
    flags = map(str, ["--folder", folder, "--port", port, "--replicas", 1, *flags])
    command = [sys.executable, "-m", "tools.cluster", *flags]
    return await asyncio.create_subprocess_exec(
        *command, cwd=ROOT, env=os.environ | env, stdout=PIPE, stderr=PIPE
    )


async def refusal(folder, port, *flags, **env):
    process = await cluster(folder, port, *flags, **env)
    _, error = await process.communicate()
    assert process.returncode == 1
    assert error.startswith(b"Error: ")
    return error.decode()


async def test_it_serves_until_it_is_stopped_and_leaves_no_process(tmp_path):
    port = free_port()
    async with ScriptedEngine() as engine:
        flags = ["--engine", engine.url, "--model", model_folder("smollm2")]
        process = await cluster(tmp_path / "new", port, *flags, GATEWAY_ADMIN_KEY="mine")
        try:
            await process.stdout.readuntil(b"Admin key:")
            children = psutil.Process(process.pid).children()
            async with connect(f"http://127.0.0.1:{port}", engine, "smollm2", "mine") as gateway:
                gateway.say("Hello")
                assert (await (await gateway.session()).chat([user("Hi")]))["content"] == "Hello"
            assert "Change --port" in await refusal(tmp_path / "other", port, *flags)
            assert "Change --folder" in await refusal(tmp_path / "new", free_port(), *flags)
        finally:
            process.send_signal(signal.SIGHUP)
            await process.communicate()
    assert process.returncode == 0
    assert [child.is_running() for child in children] == [False] * 3


async def test_it_names_what_kept_it_from_starting(tmp_path):
    flags = ["--engine", f"http://127.0.0.1:{free_port()}"]
    assert "REDIS_PASSWORD may hold only" in await refusal(
        tmp_path, free_port(), *flags, REDIS_PASSWORD="a b"
    )
    assert "cannot be reached" in await refusal(tmp_path, free_port(), *flags)
