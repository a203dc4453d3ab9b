"""The one path of an episode: open a session, run the agent, take the rows, score."""

import asyncio
import math
import random
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from msgspec import Struct, structs

from client_sdk import rewards
from client_sdk.adapters import RewardAdapter
from client_sdk.calling import OutOfTime, call, describe, supervised
from client_sdk.columns import as_fields, columns_of
from client_sdk.episode import Episode
from client_sdk.errors import GatewayRefusal, InfrastructureError
from client_sdk.records import Session, Trajectory
from client_sdk.result import TaskResult, require_result
from client_sdk.runners import process
from client_sdk.runners.base import Runners, is_infrastructure, own_copy, require_runners, runner_for
from client_sdk.runners.command import crash_of
from client_sdk.running.options import Plan, kinds_of
from client_sdk.running.sessions import Sessions

# In multiples of the client's patience, which is also the longest pause.
FIRST_PAUSE = 1 / 60
FORGET_AFTER = 3
GIVE_UP_AFTER = 10


class Job(Struct, frozen=True):
    """An episode that is yet to run."""

    group_id: str
    sample_index: int
    repeat_index: int
    sample: dict[str, Any]


class Rollout:
    def __init__(self, sessions: Sessions, runners: Runners, plan: Plan) -> None:
        require_runners(runners)
        self.sessions = sessions
        self.runners = runners
        self.plan = plan
        self._backoff = Backoff(sessions.control.patience)
        self._has_created = False

    async def run(self, job: Job) -> Episode:
        """Raises only when the gateway refuses the first session, as it would for every episode."""
        started = time.monotonic()
        episode = await self._run_with_retries(job)
        if episode.status != "failed":
            await self._score(episode)
        self._label_rows(episode)
        episode.seconds = round(time.monotonic() - started, 3)
        return episode

    async def _run_with_retries(self, job: Job) -> Episode:
        for attempt in range(1, self.plan.retries + 2):
            episode = Episode(
                group_id=job.group_id,
                sample_index=job.sample_index,
                repeat_index=job.repeat_index,
                sample=job.sample,
                status="ok",
                attempts=attempt,
            )
            await self._backoff.wait_before(attempt)
            lost = await self._attempt(episode)
            self._backoff.record(lost=lost)
            if not lost:
                break
        return episode

    async def _attempt(self, episode: Episode) -> bool:
        """Whether the episode was lost to the infrastructure."""
        options = self.plan.session_for(episode.attempts)
        patience = 0 if self._backoff.hopeless else None
        try:
            async with self.sessions.opened(options, patience) as session:
                self._has_created = True
                episode.session_id = session.session_id
                lost = await self._run_agent(episode, session)
                await self._take_rows(episode)
                return lost
        except (GatewayRefusal, InfrastructureError) as error:
            if isinstance(error, GatewayRefusal) and self._is_callers_mistake(error):
                raise
            _fail(episode, str(error))
            return True

    def _is_callers_mistake(self, refusal: GatewayRefusal) -> bool:
        """Not once these options have been taken; nor, if it is a proxy's, once this URL and key have."""
        if refusal.code:
            return not self._has_created
        return not self.sessions.has_created

    async def _run_agent(self, episode: Episode, session: Session) -> bool:
        """Whether the episode was lost to the infrastructure."""
        own = {"session": session, "sample_index": episode.sample_index, "repeat_index": episode.repeat_index}
        token = process.admin_key.set(self.sessions.control.admin_key)
        try:
            work = call(runner_for(episode.sample, self.runners), **own, **own_copy(episode.sample))
            episode.result = require_result(await supervised(work, self.plan.timeout), "The runner")
            episode.finished = episode.result.finished
        except OutOfTime as error:
            episode.status = "timeout"
            episode.error = str(error)
            episode.finished = False
        except Exception as error:
            _fail(episode, describe(error))
            return is_infrastructure(error)
        finally:
            process.admin_key.reset(token)
        return False

    async def _take_rows(self, episode: Episode) -> None:
        try:
            answer = await self.sessions.rows_of(episode.session_id)
        except GatewayRefusal as error:
            if error.status == 404:
                raise InfrastructureError(f"The session was lost. {error}") from None
            _fail(episode, str(error))
            return
        episode.model = answer.model
        episode.dropped = answer.dropped
        for row in answer.trajectories:
            if row.kind in kinds_of(self.plan.select):
                episode.trajectories.append(row.unpack())
            else:
                _count_dropped(episode, "unselected", row.response_mask.count(1))
        if not episode.trajectories and episode.status == "ok":
            cause = crash_of(episode.result) or "Does it use the session's URL and key?"
            _fail(episode, f"The agent got no reply from the model. {cause}")

    async def _score(self, episode: Episode) -> None:
        if episode.result is None:
            episode.reward_score = self.plan.timeout_reward if episode.trajectories else None
            return
        step = "reward adapter"
        try:
            reward = rewards.runner_reward(episode.result, self._adapter_for(episode.sample))
            if self.plan.scorer:
                step = "scorer"
                sample = own_copy(episode.sample)
                main = episode.trajectories[0]
                scoring = rewards.scorer_reward(self.plan.scorer, sample, main, episode.result, reward)
                reward = await supervised(scoring, self.plan.timeout)
        except Exception as error:
            _fail(episode, f"The {step} failed. {describe(error)}")
        else:
            episode.reward_score = reward.score
            episode.reward_metrics = reward.metrics
            episode.reward_components = reward.components

    def _adapter_for(self, sample: dict[str, Any]) -> RewardAdapter | None:
        chosen = self.plan.reward_adapter
        if isinstance(chosen, Mapping):
            chosen = chosen.get(sample.get("data_source", ""))
        if chosen is not None:
            return chosen
        return getattr(runner_for(sample, self.runners), "reward_adapter", None)

    def _label_rows(self, episode: Episode) -> None:
        result = episode.result or TaskResult(finished=episode.finished)
        name = f"sample {episode.sample_index}, repeat {episode.repeat_index},"
        episode.metadata = rewards.metadata_of(result, episode.reward_score, name)
        for row in episode.trajectories:
            row.finished = episode.finished
            row.reward_score = episode.reward_score
            row.reward_metrics = dict(episode.reward_metrics)
        if self.plan.mask_unfinished_episode and episode.finished is False:
            _count_dropped(episode, "unfinished", sum(sum(row.response_mask) for row in episode.trajectories))
            episode.trajectories = [_untrained(row) for row in episode.trajectories]


def _untrained(row: Trajectory) -> Trajectory:
    """A column that covers the context is true of a token whether or not it is trained."""
    columns = {
        column: items if column.covers_context else column.blank(len(items))
        for column, items in columns_of(row).items()
    }
    return structs.replace(row, **as_fields(columns))


def _fail(episode: Episode, error: str) -> None:
    episode.status = "failed"
    episode.error = f"{error}\nBefore that: {episode.error}" if episode.error else error


def _count_dropped(episode: Episode, reason: str, tokens: int) -> None:
    episode.dropped = dict(Counter(episode.dropped) + Counter({reason: tokens}))


class Backoff:
    """Slows the episodes of a call down while they are being lost, so that an outage does not use them up.

    An outage is a run of lost attempts, with no other attempt and no long quiet between them.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._first_loss = self._last_loss = -math.inf

    @property
    def hopeless(self) -> bool:
        """Whether the outage has lasted so long that the call should end rather than wait."""
        return self._in_outage() and self._last_loss - self._first_loss > GIVE_UP_AFTER * self._patience

    def record(self, *, lost: bool) -> None:
        if not self._in_outage():
            self._first_loss = time.monotonic()
        self._last_loss = time.monotonic() if lost else -math.inf

    async def wait_before(self, attempt: int) -> None:
        """Twice as long for each retry, and at least as long as the outage has lasted."""
        if self.hopeless:
            return
        first_pause = FIRST_PAUSE * self._patience
        pause = 0.0
        if attempt > 1:
            pause = first_pause * 2 ** min(attempt - 2, 10)
        if self._in_outage():
            pause = max(pause, first_pause, self._last_loss - self._first_loss)
        await asyncio.sleep(min(pause, self._patience) * random.uniform(0.5, 1))

    def _in_outage(self) -> bool:
        return time.monotonic() - self._last_loss < FORGET_AFTER * self._patience
