"""One trial while it runs: what ends its agent, and whether the sandbox was sound meanwhile."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from typing import NoReturn

from harbor.trial.hooks import TrialEvent
from harbor.trial.trial import Trial

from client_sdk.calling import uninterrupted
from client_sdk.errors import InfrastructureError, RolloutError
from client_sdk.runners.harbor import probes
from client_sdk.runners.harbor.outcomes import cut_off, logs_of
from client_sdk.runners.harbor.sandboxes import Sandboxes

Check = Callable[[], Awaitable[RolloutError | None]]


class RunningTrial:
    """An error from a check ends it. One comes before the first step, the other after an agent's error."""

    def __init__(self, trial: Trial, before_agent: Check, after_error: Check) -> None:
        self.agent_errors: list[Exception] = []
        self._trial = trial
        self._before_agent = before_agent
        self._after_error = after_error
        self._sandboxes = Sandboxes(trial)
        self._agent_has_run = False
        self._agent_is_running = False
        self._cancelled = False
        self._fault: RolloutError | None = None
        self._unrelated_error: BaseException | None = None
        trial.add_hook(TrialEvent.AGENT_START, self._end_if_cancelled)
        trial.add_hook(TrialEvent.VERIFICATION_START, self._end_if_cancelled)
        trial.add_hook(TrialEvent.AGENT_START, self._on_agent_start)
        trial.add_hook(TrialEvent.AGENT_END, self._on_agent_end)

    async def finish(self) -> None:
        task = asyncio.create_task(self._trial.run())
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError as cancellation:
            self._cancelled = True
            cause = self._blame()
            await uninterrupted(self._sandboxes.wind_down(task), past_grace=True)
            raise cancellation from cause
        if self._fault:
            raise self._fault

    def _blame(self) -> InfrastructureError | None:
        """For the option `timeout`. The time that a sandbox or a verifier takes is not the policy's."""
        if self._agent_is_running:
            return None
        phase = "the sandbox's start or the agent's installation"
        if self._agent_has_run:
            phase = "the verifier or the sandbox's stop"
        return InfrastructureError(f"The time ran out in {phase}. {logs_of(self._trial)}")

    async def _end_if_cancelled(self, event: object) -> None:
        """Harbor goes on after a cancellation that came while it stopped the agent's sandbox."""
        if self._cancelled:
            raise asyncio.CancelledError

    async def _on_agent_start(self, event: object) -> None:
        if not self._agent_has_run and (fault := await self._before_agent()):
            self._end_with(fault)
        self._agent_has_run = self._agent_is_running = True
        self._unrelated_error = sys.exception()

    async def _on_agent_end(self, event: object) -> None:
        """Harbor calls this in a `finally`. Its result keeps neither an error's type nor its phase."""
        self._agent_is_running = False
        error = sys.exception()
        if self._cancelled:
            return
        sandbox, logs = self._trial.agent_environment, logs_of(self._trial)
        if not await probes.is_alive(sandbox):
            self._end_with(InfrastructureError(f"The sandbox does not answer after the agent. {logs}"))
        if isinstance(error, Exception) and error is not self._unrelated_error:
            self.agent_errors.append(error)
            if await probes.has_caused(sandbox, error):
                self._end_with(cut_off(self._trial, error))
            if fault := await self._after_error():
                self._end_with(fault)

    def _end_with(self, fault: RolloutError) -> NoReturn:
        """Harbor does not pass on the error of a hook."""
        self._fault = fault
        raise fault
