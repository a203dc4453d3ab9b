"""The work of `rollout-gateway run`: tasks in, a saved batch out."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any

from client_sdk import storage
from client_sdk.episode import Episode
from client_sdk.errors import BatchFailed
from client_sdk.journal import open_journal
from client_sdk.progress import progress_bar
from client_sdk.records import Vocabulary
from client_sdk.rollout import Rollout
from client_sdk.scheduler import Scheduler
from client_sdk.summary import summarize
from client_sdk.terminal import Terminal


async def run_tasks(
    rollout: Rollout, tasks: Sequence[dict[str, Any]], out: Path, n: int, concurrency: int
) -> None:
    async with aclosing(rollout.control):
        vocabulary = await rollout.control.read(Vocabulary, "GET", "/vocabulary")
        with open_journal(out, tasks) as journal:
            jobs = journal.remaining_jobs(n)
            if saved := len(tasks) * n - len(jobs):
                Terminal(stderr=True).say(f"{out} already has {saved} episodes; {len(jobs)} are left to run.")
            with progress_bar(len(jobs), shown=bool(jobs)) as advance:
                async with aclosing(Scheduler().episodes(rollout, jobs, concurrency)) as episodes:
                    async for episode in episodes:
                        journal.append(episode, vocabulary)
                        advance(episode)


def report(out: Path) -> None:
    """Prints the summary, and raises if every episode failed."""
    terminal, figures = Terminal(), summarize(_saved_episodes(out))
    terminal.summary(figures)
    if figures["failed"]:
        first = next(episode for episode in _saved_episodes(out) if episode.status == "failed")
        cause = f"The first, on task {first.sample_index + 1}: {first.error}"
        if figures["failed"] == figures["episodes"]:
            raise BatchFailed(f"Every episode failed. {cause}")
        terminal.say(f"Run the same line again to retry the episodes that failed. {cause}", "red")
    elif not figures["scored"]:
        terminal.say("No episode has a reward. One comes from the agent's result, a --grader or a --scorer.")
    terminal.say(f"Saved. To look at it: rollout-gateway show {shlex.quote(str(out))}")


def _saved_episodes(path: Path) -> Iterator[Episode]:
    return (storage.decode_line(line, where)[0] for where, _, line in storage.numbered_lines(path))
