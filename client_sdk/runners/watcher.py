"""A program that waits for the SDK's process to die, and then ends the commands that it was running.

It is run as a file, without site-packages, so it imports only the standard library. Its arguments are the
SDK's `Identity`. Each line of its input is `starting ID`, `started ID PID BIRTH` or `ended ID`.
"""

import os
import select
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ID_VARIABLE = "ROLLOUT_COMMAND_ID"
TERMINATE_SECONDS = 2.0
POLL_SECONDS = 0.1


class Identity(NamedTuple):
    """A process id is used again, but not within the clock tick of its process's birth."""

    pid: int
    birth: int


class Process(NamedTuple):
    identity: Identity
    is_alive: bool
    elders: list[int]
    """The ids of its parent, its group and its session."""


Commands = dict[str, Identity | None]
"""By command id. There is no identity until the SDK has learnt it."""


def process_of(pid: int) -> Process | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return Process(Identity(pid, int(fields[19])), fields[0] not in b"ZX", list(map(int, fields[1:4])))


def is_alive(identity: Identity) -> bool:
    process = process_of(identity.pid)
    return process is not None and process.identity == identity and process.is_alive


def lines_until_death(sdk: Identity) -> Iterator[str]:
    """The end of the input is not enough to wait for: a child that the SDK has forked keeps it open."""
    unfinished = ""
    while True:
        # Asked first, so that its last lines are still read.
        was_alive = is_alive(sdk)
        if select.select([sys.stdin], [], [], POLL_SECONDS if was_alive else 0)[0]:
            if not (data := os.read(sys.stdin.fileno(), 2**16)):
                return
            *lines, unfinished = (unfinished + data.decode()).split("\n")
            yield from lines
        elif not was_alive:
            return


def commands_left_by(sdk: Identity) -> Commands:
    commands: Commands = {}
    for line in lines_until_death(sdk):
        event, command_id, *identity = line.split()
        if event == "starting":
            commands[command_id] = None
        elif event == "started":
            commands[command_id] = Identity(*map(int, identity))
        else:
            del commands[command_id]
    return commands


class Orphans:
    """The processes of `commands`.

    The id in its environment tells one that the SDK had no time to report, or whose parent is gone.
    """

    def __init__(self, sdk: Identity, commands: Commands) -> None:
        self.sdk = sdk
        self.marks = {f"{ID_VARIABLE}={command_id}".encode() for command_id in commands}
        self.known = {identity for identity in commands.values() if identity}
        self.is_any_starting = None in commands.values()

    def end(self) -> None:
        # A command that is starting has its environment only once its program is loaded.
        _end(self._find, waits_for_more=self.is_any_starting)

    def _find(self) -> set[Identity]:
        processes = list(_processes_since(self.sdk))
        juniors = defaultdict(list)
        for process in processes:
            for elder in process.elders:
                juniors[elder].append(process)
        pending = [process for process in processes if self._is_ours(process.identity)]
        found = set()
        while pending:
            process = pending.pop()
            self.known.add(process.identity)
            pending += juniors.pop(process.identity.pid, [])
            if process.is_alive:
                found.add(process.identity)
        return found

    def _is_ours(self, identity: Identity) -> bool:
        return identity in self.known or _carries(identity, self.marks)


def end_marked(sdk: Identity, mark: bytes) -> None:
    """Ends the processes that have `mark`, a NAME=VALUE, in their environment."""

    def find() -> set[Identity]:
        return {process.identity for process in _processes_since(sdk) if _carries(process.identity, {mark})}

    if find():
        _end(find)


def _end(find: Callable[[], set[Identity]], *, waits_for_more: bool = False) -> None:
    _signal(find(), signal.SIGTERM)
    deadline = time.monotonic() + TERMINATE_SECONDS
    while (find() or waits_for_more) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    killed: set[Identity] = set()
    while left := find() - killed:
        _signal(left, signal.SIGKILL)
        killed |= left


def _carries(identity: Identity, marks: set[bytes]) -> bool:
    try:
        environment = Path(f"/proc/{identity.pid}/environ").read_bytes()
    except OSError:
        return False
    return not marks.isdisjoint(environment.split(b"\0"))


def _processes_since(sdk: Identity) -> Iterator[Process]:
    for entry in Path("/proc").iterdir():
        process = process_of(int(entry.name)) if entry.name.isdigit() else None
        if process and process.identity.birth >= sdk.birth:
            yield process


def _signal(identities: Iterable[Identity], number: signal.Signals) -> None:
    """Never a group: an attached command shares its own with the user's other programs."""
    for identity in sorted(identities, key=lambda identity: identity.birth):
        if is_alive(identity):
            with suppress(ProcessLookupError, PermissionError):
                os.kill(identity.pid, number)


def main() -> None:
    # What ends every Python process of a job must not end this one before its work is done.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sdk = Identity(*map(int, sys.argv[1:]))
    Orphans(sdk, commands_left_by(sdk)).end()


if __name__ == "__main__":
    main()
