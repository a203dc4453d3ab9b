"""From samples to jobs, and from finished episodes back to groups."""

import logging
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from itertools import count
from uuid import uuid4

from client_sdk.batch import Batch
from client_sdk.episode import Episode, Group
from client_sdk.errors import BatchFailed
from client_sdk.plain import counted, printable
from client_sdk.rollout import Job
from client_sdk.runners.base import Sample, require_sample
from client_sdk.scheduler import Source, each

logger = logging.getLogger(__name__)


async def jobs_of(samples: Source[Sample], n: int) -> AsyncIterator[Job]:
    indices = count()
    async for sample in each(samples):
        index, group_id = next(indices), uuid4().hex
        fields = require_sample(sample, f"Sample {index}")
        for repeat in range(n):
            yield Job(group_id, index, repeat, fields)


async def groups_of(
    episodes: AsyncGenerator[Episode],
    n: int,
    on_episode: Callable[[Episode], object],
) -> AsyncGenerator[Group]:
    waiting: dict[str, list[Episode]] = defaultdict(list)
    async with aclosing(episodes):
        async for episode in episodes:
            on_episode(episode)
            waiting[episode.group_id].append(episode)
            if len(waiting[episode.group_id]) == n:
                yield completed_group(waiting.pop(episode.group_id))


def completed_group(episodes: list[Episode]) -> Group:
    group = Group(sorted(episodes, key=lambda episode: episode.repeat_index))
    group.assign_advantages()
    if len(group.rewards) == 1 < len(episodes):
        logger.warning(
            "Sample %d has one scored episode of %d, so it has no baseline.",
            group.sample_index,
            len(episodes),
        )
    return group


async def kept_groups(
    groups: AsyncGenerator[Group], keep: Callable[[Group], bool] | None, give_up_after: int
) -> AsyncGenerator[Group]:
    """With an endless source, a broken runner or a task that is too hard would otherwise spin for ever."""
    barren = 0
    async with aclosing(groups):
        async for group in groups:
            kept = keep is None or keep(group)
            failed = all(episode.status == "failed" for episode in group.episodes)
            barren = 0 if kept and not failed else barren + 1
            if barren >= give_up_after:
                last = group.episodes[0].error if failed else f"its rewards were {group.rewards}"
                message = (
                    f"{barren} groups in a row failed or were not kept (see give_up_after). The last: {last}"
                )
                raise BatchFailed(message, Batch(group.episodes))
            if kept:
                yield group


def report_failures(batch: Batch) -> None:
    failed = [episode for episode in batch.episodes if episode.status == "failed"]
    if not failed:
        return
    total = counted(len(batch.episodes), "episode")
    message = f"{len(failed)} of {total} failed. The first: {failed[0].error}"
    if len(failed) == len(batch.episodes):
        raise BatchFailed(message, batch)
    logger.warning("%s", printable(message.splitlines()[0]))
