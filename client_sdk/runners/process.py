"""Runs one command in the environment of its session, and leaves no process of it behind."""

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO

import aiohttp
from msgspec import Struct

from client_sdk.calling import uninterrupted
from client_sdk.errors import InfrastructureError
from client_sdk.records import Session
from client_sdk.runners.watcher import TERMINATE_SECONDS
from client_sdk.runners.watching import watched_process

Command = Sequence[str | os.PathLike[str]]

KEPT_OUTPUT_BYTES = 2**20

# Set for the length of an episode, so that the key is withheld under whatever name it was exported.
admin_key: ContextVar[str | None] = ContextVar("admin_key", default=None)

SHORTEST_EMBEDDED_KEY = 8

READY_SECONDS = 10.0

GEMINI_VARIABLES = {"GEMINI_API_KEY", "GOOGLE_API_KEY", "GOOGLE_GEMINI_BASE_URL"}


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
    """No shell is involved. With `inherit_env=False` the command inherits only PATH.

    A grader takes `None` for the session: what it asked of the model there would be trained on.
    Raises `InfrastructureError` if a command with a session fails and the gateway then is not ready.
    """
    environment = command_environment(session, env or {}, inherit=inherit_env)
    outcome = await _run(require_command(command), stdin, cwd, environment)
    if session is None or outcome.returncode == 0:
        return outcome
    if outage := await outage_of(session):
        raise InfrastructureError(f"The command exited with status {outcome.returncode}, and {outage}")
    return outcome


async def _run(
    arguments: list[str], stdin: str, cwd: str | os.PathLike[str] | None, environment: dict[str, str]
) -> CommandOutcome:
    # Files, since a pipe stays open for as long as any stray child holds it.
    with TemporaryFile() as source, TemporaryFile() as stdout, TemporaryFile() as stderr:
        source.write(stdin.encode())
        source.seek(0)
        async with watched_process(
            arguments,
            environment,
            stdin=source,
            stdout=stdout,
            stderr=stderr,
            cwd=cwd,
            start_new_session=True,
        ) as process:
            try:
                returncode = await process.wait()
            finally:
                await uninterrupted(_end(process))
        return CommandOutcome(returncode, _tail(stdout), _tail(stderr))


def scratch() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="rollout-", ignore_cleanup_errors=True)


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
    groups = set()
    pending = [pid]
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


def command_environment(
    session: Session | None, extra: Mapping[str, str], *, inherit: bool
) -> dict[str, str]:
    """`GATEWAY_*` variables are not inherited: they hold the admin key and the password of Redis."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if (inherit or name == "PATH") and not name.startswith("GATEWAY_")
    }
    own = {} if session is None else _variables_of(session)
    if session is not None:
        # Claude Code would send this in place of the session's key, and Google's clients GOOGLE_API_KEY.
        inherited.pop("ANTHROPIC_AUTH_TOKEN", None)
        # An agent that is given one of these has a Gemini model of its own, which must not be the policy.
        if GEMINI_VARIABLES.isdisjoint(extra):
            inherited.pop("GOOGLE_API_KEY", None)
            own |= {"GOOGLE_GEMINI_BASE_URL": session.gemini_base_url, "GEMINI_API_KEY": session.api_key}
    keys = [key for key in (admin_key.get(), os.environ.get("GATEWAY_ADMIN_KEY")) if key]
    given = {**inherited, **extra}
    safe = {name: value for name, value in given.items() if not any(_holds(value, key) for key in keys)}
    return safe | own


def _variables_of(session: Session) -> dict[str, str]:
    return {
        "ROLLOUT_SESSION_ID": session.session_id,
        "OPENAI_BASE_URL": session.base_url,
        "OPENAI_API_BASE": session.base_url,
        "OPENAI_API_KEY": session.api_key,
        "ANTHROPIC_BASE_URL": session.anthropic_base_url,
        "ANTHROPIC_API_KEY": session.api_key,
    }


def _holds(value: str, key: str) -> bool:
    # A very short key is inside PATH by chance.
    return key in value if len(key) >= SHORTEST_EMBEDDED_KEY else key == value


async def outage_of(session: Session) -> str | None:
    """Tells an agent that failed from one whose gateway did.

    Asks at the agent's own address, which is the only one known on another machine.
    """
    url = session.base_url.rpartition("/sessions/")[0] + "/readyz"
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=READY_SECONDS)) as http,
            http.get(url, allow_redirects=False) as response,
        ):
            # A proxy that hides the route says nothing of the gateway, and must not excuse every failure.
            return f"{url} answered {response.status}" if response.status >= 500 else None
    except (aiohttp.ClientError, TimeoutError) as error:
        return f"{url} cannot be reached ({str(error) or type(error).__name__})"
