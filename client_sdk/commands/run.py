"""The work of `rollout-gateway run`: tasks in, a saved batch out."""

import asyncio
import shlex
import signal
from collections.abc import Coroutine
from contextlib import aclosing
from pathlib import Path
from typing import Any

from client_sdk.client import GatewayClient
from client_sdk.commands.agent import NamedAgent
from client_sdk.commands.journal import open_journal, saved_episodes
from client_sdk.commands.loading import Loader
from client_sdk.commands.tasks import read_tasks
from client_sdk.episode import failed_unscored
from client_sdk.errors import BatchFailed
from client_sdk.formats.values import counted
from client_sdk.runners.base import require_runners
from client_sdk.running.options import Plan
from client_sdk.summary import summarize
from client_sdk.terminal import Terminal, progress_bar

INTERRUPTED = 130


class TaskRun:
    """Making one loads and checks all that the command line names, and starts no work."""

    def __init__(self, tasks_file: Path, agent: NamedAgent, **options: Any) -> None:
        loader = Loader()
        self._runner = agent.runner(loader)
        require_runners(self._runner)
        loaded = {
            name: loader.instance(options[name]) for name in ("reward_adapter", "scorer") if options[name]
        }
        if ":" in options["advantage"]:
            loaded["advantage"] = loader.instance(options["advantage"])
        self._plan = Plan.of(options | loaded)
        self._tasks = read_tasks(tasks_file, self._runner, has_scorer=bool(self._plan.scorer))

    def run(self, gateway: GatewayClient, out: Path, n: int, concurrency: int) -> int:
        """Gives the exit status."""
        try:
            asyncio.run(_until_signal(self._run(gateway, out, n, concurrency)))
        except asyncio.CancelledError:
            message = "Interrupted. Finished episodes are saved: run the same line again to go on."
            Terminal(stderr=True).say(message)
            return INTERRUPTED
        _report(out)
        return 0

    async def _run(self, gateway: GatewayClient, out: Path, n: int, concurrency: int) -> None:
        async with gateway:
            vocabulary = await gateway.vocabulary()
            with open_journal(out, self._tasks, self._plan.advantage) as journal:
                jobs = journal.remaining_jobs(n)
                if saved := len(self._tasks) * n - len(jobs):
                    Terminal(stderr=True).say(
                        f"{out} already has {counted(saved, 'episode')}; {len(jobs)} left to run. "
                        "Saved ones are not run or graded again: for that, use another --out."
                    )
                episodes = gateway._episodes(jobs, self._runner, self._plan, concurrency)
                with progress_bar(len(jobs), shown=bool(jobs)) as advance:
                    async with aclosing(episodes):
                        async for episode in episodes:
                            journal.append(episode, vocabulary)
                            advance(episode)


async def _until_signal(work: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(work)
    signals = [signal.SIGINT, signal.SIGTERM]
    # Under nohup a hang-up is ignored, and must stay so.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signals.append(signal.SIGHUP)
    for number in signals:
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    await task


def _report(out: Path) -> None:
    """Prints the summary, and raises if every episode failed."""
    terminal = Terminal()
    figures = summarize(saved_episodes(out))
    terminal.summary(figures)
    first = next(filter(failed_unscored, saved_episodes(out)), None) if figures["failed"] else None
    if first:
        cause = f"The first, on task {first.sample_index + 1}: {first.error}"
        if figures["failed"] == figures["episodes"] and not figures["scored"]:
            raise BatchFailed(f"Every episode failed. {cause}")
        terminal.say(f"Run the same line again to retry the episodes that failed. {cause}", "red")
    elif not figures["scored"] and figures["timeout"] == figures["episodes"]:
        terminal.say(
            "No episode has a reward, since none ran to its end. Raise --timeout or give a --timeout-reward, "
            "and use another --out: saved episodes are not run again."
        )
    elif not figures["scored"]:
        terminal.say(
            "No episode has a reward. One comes from the agent's result, a --grader or a --scorer. "
            "Add one and use another --out: saved episodes are not run or graded again."
        )
    if overflows := figures.get("incidents/context_overflow"):
        terminal.say(
            f"In {counted(int(overflows), 'episode')}, a request did not fit the context. If that was the "
            "first, the agent's own prompt is too long for this model, and its rows may be only summaries.",
            "yellow",
        )
    terminal.say(f"Saved. To look at it: rollout-gateway show {shlex.quote(str(out))}")
