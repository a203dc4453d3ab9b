"""Runs one command, and leaves no process of it behind."""

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from msgspec import Struct

from client_sdk.calling import uninterrupted
from client_sdk.errors import InfrastructureError
from client_sdk.records import Session
from client_sdk.runners.environment import command_environment
from client_sdk.runners.readiness import outage_of

Command = Sequence[str | os.PathLike[str]]

KEPT_OUTPUT_BYTES = 2**20
TERMINATE_SECONDS = 2.0


class CommandOutcome(Struct, frozen=True):
    """`stdout` and `stderr` are the last MiB of each."""

    returncode: int
    stdout: str
    stderr: str

    def check(self, name: str = "command") -> None:
        if self.returncode != 0:
            raise RuntimeError(exit_message(name, self.returncode, last_words(self)))


def last_words(outcome: CommandOutcome) -> str:
    return (outcome.stderr.strip() or outcome.stdout.strip())[-2000:]


def exit_message(name: str, status: int, output: str) -> str:
    return f"The {name} exited with status {status}\n{output}".strip()


async def run_command(
    command: Command,
    session: Session | None,
    *,
    stdin: str = "",
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    inherit_env: bool = True,
) -> CommandOutcome:
    """No shell is involved. With `inherit_env=False` the command gets only PATH, `env` and the session.

    A grader takes `None` for the session: what it asked of the model there would be trained on.
    Raises `InfrastructureError` if a command with a session fails and the gateway then is not ready.
    """
    environment = command_environment(session, env or {}, inherit=inherit_env)
    outcome = await _run(require_command(command), stdin, cwd, environment)
    if session is not None and outcome.returncode != 0 and (outage := await outage_of(session)):
        raise InfrastructureError(f"The command exited with status {outcome.returncode}, and {outage}")
    return outcome


async def _run(
    arguments: list[str], stdin: str, cwd: str | os.PathLike[str] | None, environment: dict[str, str]
) -> CommandOutcome:
    # Files, since a pipe stays open for as long as any stray child holds it.
    with TemporaryFile() as source, TemporaryFile() as stdout, TemporaryFile() as stderr:
        source.write(stdin.encode())
        source.seek(0)
        process = await asyncio.create_subprocess_exec(
            *arguments,
            stdin=source,
            stdout=stdout,
            stderr=stderr,
            cwd=cwd,
            env=environment,
            start_new_session=True,
        )
        try:
            returncode = await process.wait()
        finally:
            await uninterrupted(_end(process))
        return CommandOutcome(returncode, _tail(stdout), _tail(stderr))


def require_command(command: Command) -> list[str]:
    if isinstance(command, str) or not command:
        raise TypeError(f'A command is a list such as ["python", "agent.py"], not {command!r:.80}')
    return [os.fspath(argument) for argument in command]


async def _end(process: asyncio.subprocess.Process) -> None:
    groups = {process.pid}
    if process.returncode is None:
        groups |= _groups_below(process.pid)
        _signal(groups, signal.SIGTERM)
        with suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), TERMINATE_SECONDS)
    _signal(groups, signal.SIGKILL)
    await process.wait()


def _groups_below(pid: int) -> set[int]:
    """Agents start shell tools in process groups of their own. Only Linux lists a process's children."""
    groups, pending = set(), [pid]
    while pending:
        parent = pending.pop()
        with suppress(OSError):
            groups.add(os.getpgid(parent))
            for listing in Path(f"/proc/{parent}/task").glob("*/children"):
                pending += map(int, listing.read_text().split())
    return groups


def _signal(groups: set[int], number: signal.Signals) -> None:
    for group in groups:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)


def _tail(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - KEPT_OUTPUT_BYTES))
    return file.read(KEPT_OUTPUT_BYTES).decode(errors="replace")
