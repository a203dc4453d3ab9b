"""Commands end with the process that runs them, however it dies."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from client_sdk.runners import run_command, watcher
from tests.sdk.agents import ADMIN_KEY, is_running, until

# With no environment to know them by: the agent, a child in another session, and an orphan in its group.
FAMILY = "echo $$ >> pids; setsid sleep 600 & echo $! >> pids; (sleep 600 & echo $! >> pids); exec sleep 600"
TRAINER = """
import asyncio, os, sys, threading, time
from client_sdk.runners import CommandRunner, run_command
from client_sdk.records import Session

def run(script):
    return run_command(["env", "-i", "sh", "-c", script], None)

async def started(work):
    task = asyncio.create_task(work)
    await run("true")
    return task
"""


@pytest.fixture
def processes():
    """Those that a test has started. `psutil` does not signal an id that has been used again."""
    started = []
    yield started
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture
def trainer(tmp_path, pytestconfig, processes):
    def start(code, *arguments):
        env = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath), "GATEWAY_ADMIN_KEY": ADMIN_KEY}
        command = [sys.executable, "-c", TRAINER + code, *arguments]
        process = psutil.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, start_new_session=True)
        processes.append(process)
        return process

    return start


@pytest.fixture
def listed(tmp_path, processes):
    async def listed(count, name="pids"):
        path = tmp_path / name
        await until(lambda: path.exists() and path.read_text().count("\n") == count)
        pids = list(map(int, path.read_text().split()))
        for pid in pids:
            with suppress(psutil.NoSuchProcess):
                processes.append(psutil.Process(pid))
        return pids

    return listed


def watchers_of(process):
    def is_watcher(child):
        with suppress(psutil.NoSuchProcess):
            return watcher.__file__ in child.cmdline()

    return list(filter(is_watcher, process.children()))


async def all_end(*pids):
    await until(lambda: not any(map(is_running, pids)))


async def test_agents_and_graders_end_when_the_trainers_whole_group_is_killed(trainer, listed):
    code = """
async def main():
    session = Session("s", "http://127.0.0.1:1/sessions/s/v1", "", "key")
    family = ["env", "-i", "sh", "-c", sys.argv[1]]
    own = {"session": session, "sample_index": 0, "repeat_index": 0, "raw_prompt": ""}
    runners = CommandRunner(family), CommandRunner(["true"], grader=family)
    tasks = [await started(runner(**own)) for runner in runners]
    while not os.path.exists("pids") or open("pids").read().count("\\n") < 6:
        await asyncio.sleep(0.02)
    await run(f"echo {os.getpid()} > ready")
    await asyncio.gather(*tasks)
asyncio.run(main())
"""
    process = trainer(code, FAMILY)
    pids, _ = await listed(6), await listed(1, "ready")
    (watching,) = watchers_of(process)
    assert ADMIN_KEY not in str([watching.environ(), watching.cmdline()])
    held = {path.readlink() for path in Path(f"/proc/{watching.pid}/fd").glob("[012]")}
    assert Path(f"/proc/{process.pid}/fd/1").readlink() not in held
    assert all(map(is_running, pids))
    os.killpg(process.pid, signal.SIGKILL)
    await all_end(*pids, watching.pid)


async def test_a_command_ends_that_the_trainer_had_no_time_to_report_and_that_ignores_sigterm(
    trainer, listed
):
    code = """
async def main():
    task = asyncio.create_task(run_command(["sh", "-c", sys.argv[1]], None))
    await asyncio.sleep(0)
    time.sleep(600)
asyncio.run(main())
"""
    process = trainer(code, "trap '' TERM; echo $$ > pids; kill -9 $PPID; exec sleep 600")
    await all_end(*await listed(1))
    assert process.wait() == -signal.SIGKILL


async def test_neither_a_thread_that_ends_nor_a_fork_that_lives_on_misleads_the_watcher(trainer, listed):
    code = """
loop, tasks = asyncio.new_event_loop(), []
thread = threading.Thread(target=lambda: tasks.append(loop.run_until_complete(started(run(sys.argv[1])))))
thread.start()
thread.join()
if os.fork() == 0:
    asyncio.run(run("echo $PPID >> forked; echo $$ >> forked; exec sleep 600"))
time.sleep(600)
"""
    process = trainer(code, FAMILY)
    pids, (fork, forks_command) = await listed(3), await listed(2, "forked")
    (watching,) = watchers_of(process)
    assert all(map(is_running, pids))
    process.kill()
    await all_end(*pids, watching.pid)
    assert is_running(fork) and is_running(forks_command)
    os.kill(fork, signal.SIGKILL)
    await all_end(forks_command)


async def test_a_watcher_that_was_killed_is_replaced_and_told_of_every_command(trainer, listed, tmp_path):
    code = """
async def main():
    task = await started(run(sys.argv[1]))
    while not os.path.exists("go"):
        await asyncio.sleep(0.02)
    await run("echo $PPID > ready")
    await task
asyncio.run(main())
"""
    process = trainer(code, FAMILY)
    pids = await listed(3)
    (first,) = watchers_of(process)
    first.kill()
    await all_end(first.pid)
    (tmp_path / "go").touch()
    await listed(1, "ready")
    process.kill()
    await all_end(*pids)


async def test_session_takes_its_command_along_and_no_other_process_of_its_group(
    cli, gateway, client, listed
):
    process = cli.start("session", "--", "sh", "-c", FAMILY)
    pids = await listed(3)
    neighbour = await asyncio.create_subprocess_exec("sleep", "600")
    assert os.getpgid(neighbour.pid) == os.getpgid(pids[0])
    (watching,) = watchers_of(psutil.Process(process.pid))
    process.kill()
    await all_end(*pids, watching.pid)
    await cli.ended(process)
    assert is_running(neighbour.pid)
    neighbour.kill()
    await neighbour.wait()
    (orphan,) = await client.list_sessions()
    await gateway.request("DELETE", f"/sessions/{orphan.session_id}")


def test_a_stranger_that_has_a_commands_id_is_left_alone(processes):
    stranger, ours = (psutil.Popen(["sleep", "600"], start_new_session=True) for _ in range(2))
    processes += [stranger, ours]
    reused, own = (watcher.process_of(process.pid).identity for process in (stranger, ours))
    lines = f"started a {reused.pid} {reused.birth - 1}\nstarted b {own.pid} {own.birth}\n"
    sdk = map(str, watcher.process_of(os.getpid()).identity)
    subprocess.run([sys.executable, "-S", "-P", watcher.__file__, *sdk], input=lines, text=True, check=True)
    assert (stranger.poll(), ours.wait()) == (None, -signal.SIGTERM)


async def test_commands_share_one_watcher_which_ends_with_the_last_of_them(tmp_path, listed):
    me = psutil.Process()
    before = me.children()
    waiting = ["sh", "-c", "echo $$ >> pids; until [ -e go ]; do sleep 0.05; done"]
    running = asyncio.gather(*(run_command(waiting, None, cwd=tmp_path) for _ in range(8)))
    await listed(8)
    assert len(watchers_of(me)) == 1
    (tmp_path / "go").touch()
    await running
    with pytest.raises(FileNotFoundError):
        await run_command(["no-such-program"], None)
    assert set(me.children()) <= set(before)
