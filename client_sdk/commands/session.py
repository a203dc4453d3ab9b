"""The work of `rollout-gateway session`: one command, in the user's terminal, recorded."""

import asyncio
import shlex
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from client_sdk.batch import Batch
from client_sdk.client import GatewayClient
from client_sdk.commands.loading import installed
from client_sdk.episode import Group
from client_sdk.records import Session
from client_sdk.result import TaskResult
from client_sdk.runners.base import AgentRunner, Sample
from client_sdk.runners.launch import NEUTRAL_MODEL, Launcher
from client_sdk.runners.process import command_environment
from client_sdk.runners.watching import watched_process
from client_sdk.terminal import Terminal


def record(
    gateway: GatewayClient,
    command: Sequence[str],
    out: Path,
    *,
    harness: str | None = None,
    harness_model: str | None = None,
    **options: Any,
) -> int:
    """Gives the exit status: the command's, or 1 if it succeeded and the episode did not.

    With a `harness`, the words of `command` are passed on to it.
    """
    sample: Sample
    runner: AgentRunner
    if harness is None:
        sample, runner = {"command": list(installed(command))}, _run_command
    else:
        sample = {"harness": harness, "args": list(command)}
        runner = partial(_run_harness, Launcher(harness, command, harness_model or NEUTRAL_MODEL))
    batch = asyncio.run(_one_episode(gateway, sample, runner, **options))
    (episode,) = batch.episodes
    terminal = Terminal(stderr=True)
    if episode.trajectories:
        batch.save(out)
        terminal.summary(batch.summary())
        if episode.error:
            terminal.say(episode.error, "red")
        terminal.say(f"Saved. To look at it: rollout-gateway show {shlex.quote(str(out))}")
    else:
        terminal.say(f"Nothing was saved. {episode.error}", "red")
        if harness and not command and not sys.stdin.isatty():
            terminal.say("With no terminal, a harness needs its own words for a prompt, after --.")
    return int(episode.metadata.get("exit_status") or episode.status != "ok")


async def _one_episode(gateway: GatewayClient, sample: Sample, runner: AgentRunner, **options: Any) -> Batch:
    async with gateway:
        vocabulary = await gateway.vocabulary()
        episode = await gateway.run_episode(sample, runner, **options)
    return Batch.from_groups([Group([episode])], vocabulary)


async def _run_command(session: Session, command: list[str]) -> TaskResult:
    return await _run_attached(command, command_environment(session, {}, inherit=True))


async def _run_harness(launcher: Launcher, /, session: Session) -> TaskResult:
    async with launcher.launch(session, Path.cwd(), prompt=None) as launch:
        return await _run_attached(launch.command, command_environment(session, launch.env, inherit=False))


async def _run_attached(command: list[str], env: dict[str, str]) -> TaskResult:
    """Signals end the command and not this process, which still has the rows to save."""
    async with watched_process(command, env) as process:
        _forward_signals(process)
        status = await process.wait()
    exit_status = status if status >= 0 else 128 - status
    return TaskResult(finished=status == 0, extra_info={"exit_status": exit_status})


def _forward_signals(process: asyncio.subprocess.Process) -> None:
    def forward(number: signal.Signals) -> None:
        # A terminal has sent Ctrl-C to the command as well, and agents take a second one as "quit".
        if number != signal.SIGINT or not sys.stderr.isatty():
            with suppress(ProcessLookupError):
                process.send_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, forward, number)
