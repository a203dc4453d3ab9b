"""Keeps up with the workers that verl lists."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from client_sdk.errors import RolloutError

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5


class WorkerWatch:
    """verl takes workers back for training at any time, tells nobody, and strands the replies on them.

    The watch goes on between episodes: those of verl's other processes use the workers that this one added.
    """

    def __init__(self, use: Callable[[Iterable[str]], Awaitable[None]]) -> None:
        self._use = use
        self._task: asyncio.Task[None] | None = None

    async def follow(self, balancer: Any) -> None:
        """Passes on the balancer's workers now, and from then on for as long as it lives."""
        self._balancer = balancer
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._watch())
        await self._use(await balancer.get_all_servers.remote())

    async def _watch(self) -> None:
        was_failing = False
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                addresses = await self._balancer.get_all_servers.remote()
            except Exception:
                # As a rule, the run has ended. If not, the next episode asks again and raises.
                logger.info("verl's load balancer no longer answers.", exc_info=True)
                return
            try:
                await self._use(addresses)
            except RolloutError as error:
                if not was_failing:
                    logger.warning("Cannot give verl's workers to the gateway, and will try again: %s", error)
                was_failing = True
            else:
                was_failing = False
