"""Cancels a trial so that its sandboxes, the agent's and any verifier's, are gone afterwards."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from harbor.environments.base import BaseEnvironment
from harbor.trial.trial import Trial

START_SECONDS = 120.0
WIND_DOWN_SECONDS = 60.0
STOP_SECONDS = 240.0

Method = Callable[..., Awaitable[Any]]

logger = logging.getLogger(__name__)


class Sandboxes:
    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._started: list[BaseEnvironment] = []
        self._starts: list[asyncio.Future[None]] = []
        self._stops: list[asyncio.Future[None]] = []
        self._watch(trial.agent_environment)
        # Harbor has no hook for a verifier's sandbox, but hands it to this method just before its start.
        validate = trial._validate_separate_verifier_env_policies

        def validate_and_watch(sandbox: BaseEnvironment, **options: Any) -> None:
            validate(sandbox, **options)
            self._watch(sandbox)

        trial._validate_separate_verifier_env_policies = validate_and_watch

    def _watch(self, sandbox: BaseEnvironment) -> None:
        start = _noting(self._starts, sandbox.start)

        async def noted_start(*arguments: Any, **options: Any) -> None:
            self._started.append(sandbox)
            await start(*arguments, **options)

        sandbox.start = noted_start
        sandbox.stop = _noting(self._stops, sandbox.stop)

    async def wind_down(self, running: asyncio.Task[object]) -> None:
        # Cancelled, Harbor lets `docker compose up` run on, and its container would come after the `down`.
        has_started = await _have_ended(self._starts, START_SECONDS)
        # Once cancelled, Harbor fetches the logs and then stops the sandbox. Twice, it gives up on the logs.
        for _ in range(2):
            running.cancel()
            await _have_ended([running], WIND_DOWN_SECONDS)
        has_stopped = await _have_ended([asyncio.create_task(self._stop_again(running))], STOP_SECONDS)
        if not (has_started and has_stopped):
            logger.warning("A sandbox of %s may be left. Remove it by hand.", self._trial.paths.trial_dir)

    async def _stop_again(self, running: asyncio.Task[object]) -> None:
        """A terminal's Ctrl-C also kills a `docker compose down`, which Harbor then takes for done."""
        await asyncio.wait([running])
        # Harbor shields a `stop` from a cancellation, but then does not wait for it.
        await _have_ended(self._stops, None)
        for sandbox in self._started:
            with suppress(Exception):
                await sandbox.stop(delete=self._trial.config.environment.delete)


def _noting(ends: list[asyncio.Future[None]], method: Method) -> Method:
    async def noted(*arguments: Any, **options: Any) -> Any:
        ends.append(end := asyncio.get_running_loop().create_future())
        try:
            return await method(*arguments, **options)
        finally:
            end.set_result(None)

    return noted


async def _have_ended(futures: list[asyncio.Future[Any]], seconds: float | None) -> bool:
    if waiting := [future for future in futures if not future.done()]:
        await asyncio.wait(waiting, timeout=seconds)
    return all(future.done() for future in waiting)
