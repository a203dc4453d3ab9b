"""The one path of an episode: open a session, run the agent, take the rows, score."""

import time
from collections.abc import Awaitable, Callable
from typing import Any
from uuid import uuid4

from msgspec import Struct, structs

from client_sdk.calling import OutOfTime, call, describe, supervised
from client_sdk.episode import Attempt, Episode, attempts_of
from client_sdk.errors import GatewayRefusal, InfrastructureError, SetupError, excuse
from client_sdk.layouts import with_names
from client_sdk.records import Session, SessionOptions
from client_sdk.result import require_result
from client_sdk.runners import process
from client_sdk.runners.base import Runners, own_copy, require_runners, runner_for
from client_sdk.runners.faults import used_another_loop
from client_sdk.runners.needs import required_keys
from client_sdk.running.backoff import Backoff
from client_sdk.running.endings import Ending, fail
from client_sdk.running.finalized import Finalized
from client_sdk.running.options import Plan
from client_sdk.running.scoring import Scoring
from client_sdk.running.sessions import Sessions

WRONG_LOOP = (
    "The runner used an object that belongs to another event loop, such as a shared aiohttp session or "
    "AsyncOpenAI client. A buffer runs it on a loop of its own, so make that object inside the runner."
)

BuffersLabel = Callable[[float | None], Awaitable[str | None]]
"""Gives the `weight_version` of a buffer's next session, within a patience."""


class Job(Struct, frozen=True):
    """An episode that is yet to run. The last two fields are for a run that is taken up again."""

    group_id: str
    sample_index: int
    repeat_index: int
    sample: dict[str, Any]
    run_id: str = ""
    earlier_attempts: list[Attempt] = []


class Rollout:
    def __init__(
        self, sessions: Sessions, runners: Runners, plan: Plan, *, buffers_label: BuffersLabel | None = None
    ) -> None:
        require_runners(runners)
        self.sessions = sessions
        self.runners = runners
        self.plan = plan
        self._buffers_label = buffers_label
        self._run_id = uuid4().hex
        self._scoring = Scoring(runners, plan)
        self._backoff = Backoff(sessions.control.patience)
        self._has_created = False

    async def run(self, job: Job) -> Episode:
        """Raises only for what every episode would meet: a refused session, `SetupError`, `WRONG_LOOP`."""
        started = time.monotonic()
        earlier = list(job.earlier_attempts)
        for attempt in range(1, self.plan.retries + 2):
            await self._backoff.wait_before(attempt)
            episode = await self._attempt(job, attempt)
            episode.earlier_attempts = earlier
            if episode.stop_reason != "infrastructure":
                break
            earlier = attempts_of(episode)
        episode.seconds = round(time.monotonic() - started, 3)
        return episode

    async def _attempt(self, job: Job, attempt: int) -> Episode:
        started = time.monotonic()
        episode = Episode(
            group_id=job.group_id,
            sample_index=job.sample_index,
            repeat_index=job.repeat_index,
            sample=job.sample,
            status="ok",
            attempts=attempt,
            run_id=job.run_id or self._run_id,
        )
        ending = await self._play(episode)
        episode.stop_reason = ending.stop_reason
        self._backoff.record(lost=episode.stop_reason == "infrastructure")
        if ending.outage:
            fail(episode, ending.outage)
        await self._scoring.settle(episode, ending)
        if (waited := ending.model_seconds) is not None:
            episode.model_seconds = round(waited, 3)
            episode.other_seconds = round(max(0.0, time.monotonic() - started - waited), 3)
        return episode

    async def _play(self, episode: Episode) -> Ending:
        patience = 0 if self._backoff.hopeless else None
        try:
            async with self.sessions.opened(await self._options_for(episode, patience), patience) as session:
                self._has_created = True
                episode.session_id = session.session_id
                return Ending(
                    await self._run_agent(episode, session), await self._take_rows(episode), session
                )
        except (GatewayRefusal, InfrastructureError) as error:
            if isinstance(error, GatewayRefusal) and self._is_callers_mistake(error):
                raise
            fail(episode, str(error))
            return Ending(InfrastructureError(error))

    async def _options_for(self, episode: Episode, patience: float | None) -> SessionOptions:
        options = self.plan.session_for(episode)
        if self._buffers_label is None:
            await self.sessions.warn_unless_engines_have(options.weight_version)
            return options
        return structs.replace(options, weight_version=await self._buffers_label(patience))

    def _is_callers_mistake(self, refusal: GatewayRefusal) -> bool:
        """Not once these options have been taken; nor, if it is a proxy's, once this URL and key have."""
        if refusal.code:
            return not self._has_created
        return not self.sessions.has_created

    async def _run_agent(self, episode: Episode, session: Session) -> Exception | None:
        """Gives what ended the runner, if it did not return a result."""
        own = {"session": session, "sample_index": episode.sample_index, "repeat_index": episode.repeat_index}
        token = process.admin_key.set(self.sessions.control.admin_key)
        try:
            runner = runner_for(episode.sample, self.runners)
            work = call(runner, **own, **own_copy(with_names(episode.sample, required_keys(runner))))
            episode.result = require_result(await supervised(work, self.plan.timeout), "The runner")
            episode.finished = episode.result.finished
        except SetupError:
            raise
        except OutOfTime as error:
            episode.status = "timeout"
            episode.error = str(error)
            episode.finished = False
            return error
        except Exception as error:
            if used_another_loop(error):
                if self._buffers_label:
                    raise RuntimeError(f"{WRONG_LOOP} It raised {describe(error)}") from error
                excuse(error)
            fail(episode, describe(error))
            return error
        finally:
            process.admin_key.reset(token)
        return None

    async def _take_rows(self, episode: Episode) -> Finalized | None:
        final_turn = episode.result.final_turn if episode.result else None
        try:
            rows = await self.sessions.rows_of(episode.session_id, self.plan.select, final_turn)
        except GatewayRefusal as error:
            if error.status == 404:
                raise InfrastructureError(f"The session was lost. {error}") from None
            fail(episode, str(error))
            return None
        episode.trajectories = rows.rows
        episode.model = rows.model
        episode.dropped = rows.dropped
        episode.incidents = rows.incidents
        episode.main_guessed = rows.main_guessed
        return rows
