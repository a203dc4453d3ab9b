"""One trial while it runs: what ends its agent, and that its sandboxes are gone whatever happens."""

import asyncio
import logging
import sys
from contextvars import ContextVar, copy_context

from harbor.trial.hooks import TrialEvent
from harbor.trial.trial import Trial

from client_sdk.calling import uninterrupted
from client_sdk.errors import excuse

WIND_DOWN_SECONDS = 60.0
STOP_SECONDS = 240.0

_current: ContextVar["RunningTrial"] = ContextVar("trial")

logger = logging.getLogger(__name__)


class RunningTrial:
    def __init__(self, trial: Trial) -> None:
        self.agent_errors: list[Exception] = []
        self._trial = trial
        self._agent_is_running = False
        self._cancelled = False
        self._unrelated_error: BaseException | None = None
        trial.add_hook(TrialEvent.AGENT_START, self._end_if_cancelled)
        trial.add_hook(TrialEvent.VERIFICATION_START, self._end_if_cancelled)
        trial.add_hook(TrialEvent.AGENT_START, self._on_agent_start)
        trial.add_hook(TrialEvent.AGENT_END, self._on_agent_end)

    async def finish(self) -> None:
        context = copy_context()
        context.run(_current.set, self)
        task = asyncio.create_task(self._trial.run(), context=context)
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError as cancellation:
            # The time that a sandbox or a verifier takes is not the policy's.
            excuse(cancellation, not self._agent_is_running)
            self._cancelled = True
            await uninterrupted(self._wind_down(task), past_grace=True)
            raise

    async def _wind_down(self, task: asyncio.Task[object]) -> None:
        # Once cancelled, Harbor fetches the logs and then stops the sandbox. Twice, it gives up on the logs.
        for _ in range(2):
            task.cancel()
            await asyncio.wait([task], timeout=WIND_DOWN_SECONDS)
        _, left = await asyncio.wait([task, *self._stops()], timeout=STOP_SECONDS)
        if left:
            logger.warning("The sandbox of %s did not stop. Remove it by hand.", self._trial.paths.trial_dir)

    def _stops(self) -> list[asyncio.Task[object]]:
        """Harbor shields a sandbox's `stop` from a cancellation, but then does not wait for it."""
        return [
            task
            for task in asyncio.all_tasks()
            if getattr(task.get_coro(), "__name__", None) == "stop"
            and task.get_context().get(_current) is self  # type: ignore[attr-defined, unused-ignore]
        ]

    async def _end_if_cancelled(self, event: object) -> None:
        """Harbor goes on after a cancellation that came while it stopped the agent's sandbox."""
        if self._cancelled:
            raise asyncio.CancelledError

    async def _on_agent_start(self, event: object) -> None:
        self._agent_is_running = True
        self._unrelated_error = sys.exception()

    async def _on_agent_end(self, event: object) -> None:
        """Harbor calls this in a `finally`. Its result keeps neither an error's type nor its phase."""
        self._agent_is_running = False
        error = sys.exception()
        if isinstance(error, Exception) and error is not self._unrelated_error:
            self.agent_errors.append(error)
