"""Starts commands that do not outlive this process, even if it is killed."""

import asyncio
import logging
import os
import secrets
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from client_sdk.calling import call, uninterrupted
from client_sdk.runners import watcher

# All that the watcher gets of the environment, which may hold the admin key.
INTERPRETER_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONHOME")

logger = logging.getLogger(__name__)


@asynccontextmanager
async def watched_process(
    arguments: Sequence[str], env: Mapping[str, str], **options: Any
) -> AsyncIterator[asyncio.subprocess.Process]:
    """If this process dies within the block, the command and its descendants are ended."""
    command_id = secrets.token_hex(16)
    watch = _watch_of(os.getpid())
    watch.starting(command_id)
    try:
        marked = {**env, watcher.ID_VARIABLE: command_id}
        process = await asyncio.create_subprocess_exec(*arguments, env=marked, **options)
        watch.started(command_id, process.pid)
        yield process
    finally:
        watch.ended(command_id)


async def end_marked(variable: str, value: str) -> None:
    """Ends every process that has this value in its environment, even if the caller is cancelled."""
    if sdk := _identity_of(os.getpid()):
        await uninterrupted(call(watcher.end_marked, sdk=sdk, mark=os.fsencode(f"{variable}={value}")))


class Watch:
    """One watcher for the commands of all threads. It runs only while there are any."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._lock = threading.RLock()
        self._commands: watcher.Commands = {}
        self._watcher: subprocess.Popen[bytes] | None = None

    def starting(self, command_id: str) -> None:
        with self._lock:
            if self._watcher and self._watcher.poll() is not None:
                logger.warning("The commands' watcher exited with status %d.", self._watcher.returncode)
                self._stop_watcher()
            if self._watcher is None:
                self._start_watcher()
            self._report(command_id, None)

    def started(self, command_id: str, pid: int) -> None:
        process = watcher.process_of(pid)
        # A quick command is gone already, and its id is free for a stranger.
        if process and process.elders[0] == self._pid:
            with self._lock:
                self._report(command_id, process.identity)

    def ended(self, command_id: str) -> None:
        with self._lock:
            del self._commands[command_id]
            self._send("ended", command_id)
            if not self._commands:
                self._stop_watcher()

    def _report(self, command_id: str, identity: watcher.Identity | None) -> None:
        self._commands[command_id] = identity
        if identity is None:
            self._send("starting", command_id)
        else:
            self._send("started", command_id, *identity)

    def _send(self, *words: object) -> None:
        if self._watcher and self._watcher.stdin:
            # The next command starts another watcher.
            with suppress(BrokenPipeError):
                self._watcher.stdin.write(f"{' '.join(map(str, words))}\n".encode())

    def _start_watcher(self) -> None:
        if (identity := _identity_of(self._pid)) is None:
            return
        self._watcher = subprocess.Popen(
            [sys.executable, "-S", "-P", Path(watcher.__file__).absolute(), *map(str, identity)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={name: os.environ[name] for name in INTERPRETER_VARIABLES if name in os.environ},
            start_new_session=True,
        )
        for command_id, command in list(self._commands.items()):
            self._report(command_id, command)

    def _stop_watcher(self) -> None:
        if self._watcher:
            with self._watcher:
                self._watcher.kill()
            self._watcher = None


_watches: dict[int, Watch] = {}


def _watch_of(pid: int) -> Watch:
    """By process, since a forked child inherits its parent's."""
    return _watches.setdefault(pid, Watch(pid))


@cache
def _identity_of(own_pid: int) -> watcher.Identity | None:
    # A /proc of another namespace has strangers under our ids.
    if Path("/proc/self").resolve().name == str(own_pid) and (process := watcher.process_of(own_pid)):
        return process.identity
    logger.warning("/proc does not list this process, so its commands will outlive it if it is killed.")
    return None
