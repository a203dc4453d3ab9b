"""The client that a trainer holds."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Self, Unpack
from uuid import uuid4
from weakref import WeakSet

from client_sdk.batch import Batch
from client_sdk.episode import Episode, Group
from client_sdk.errors import RolloutError
from client_sdk.records import Select, Session, SessionPage, SessionSummary, Trajectory, Vocabulary
from client_sdk.runners.base import Runners, Sample, require_sample, require_several
from client_sdk.running.backlog import Backlog
from client_sdk.running.buffer import Buffer
from client_sdk.running.control import KEY_VARIABLE, PATIENCE_SECONDS, URL_VARIABLE, Control
from client_sdk.running.expectation import Expectation
from client_sdk.running.loop import background_loop
from client_sdk.running.options import (
    EpisodeOptions,
    Plan,
    SessionKeywords,
    kinds_of,
    require_count,
    session_options,
)
from client_sdk.running.position import Position
from client_sdk.running.rollout import Job, Rollout
from client_sdk.running.scheduler import Scheduler, Source, groups_of, jobs_of, kept_groups, report_failures
from client_sdk.running.sessions import Sessions, path_of
from client_sdk.running.sieve import Keep, Sieve
from client_sdk.running.stock import Stock
from client_sdk.running.supplier import Supplier
from client_sdk.running.weights_watch import WeightsWatch
from client_sdk.terminal import progress_bar

DEFAULT_URL = "http://127.0.0.1:8000"
DEFAULT_CONCURRENCY = 64

logger = logging.getLogger(__name__)


class GatewayClient:
    """Belongs to one event loop. `patience` is how many seconds of an outage each request sits out.

    `url` defaults to `GATEWAY_URL`, or else to http://127.0.0.1:8000, and `admin_key` to `GATEWAY_ADMIN_KEY`.
    An `admin_key` of `""` sends none.
    """

    def __init__(
        self, url: str | None = None, admin_key: str | None = None, *, patience: float = PATIENCE_SECONDS
    ) -> None:
        if url is None:
            url = os.environ.get(URL_VARIABLE) or DEFAULT_URL
        if admin_key is None:
            admin_key = os.environ.get(KEY_VARIABLE)
        self._control = Control(url, admin_key, patience)
        self._sessions = Sessions(self._control)
        self._scheduler = Scheduler()
        self._suppliers: WeakSet[Supplier] = WeakSet()
        self._vocabulary: Vocabulary | None = None
        self._last_models: set[str] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Cancels the episodes that still run, and waits until their sessions and processes are gone."""
        try:
            await asyncio.gather(self._scheduler.close(), *(supplier.close() for supplier in self._suppliers))
        finally:
            await self._control.aclose()

    def session(self, **options: Unpack[SessionKeywords]) -> AbstractAsyncContextManager[Session]:
        """It is deleted when the block ends, so call `finalize` inside it. If that fails, it stays."""
        return self._sessions.opened(session_options(options))

    async def finalize(
        self, session: Session | str, *, select: Select = "used", final_turn: str | None = None
    ) -> list[Trajectory]:
        """Closes the session to its agent and gives its rows, `main` first. That holds `final_turn`."""
        kinds_of(select)
        return (await self._sessions.answering_rows(session, select, final_turn)).rows

    async def run_episode(
        self,
        sample: Sample,
        runner: Runners,
        *,
        sample_index: int = 0,
        repeat_index: int = 0,
        group_id: str | None = None,
        **options: Unpack[EpisodeOptions],
    ) -> Episode:
        """For trainers that schedule episodes themselves. What goes wrong is in the episode's `status`."""
        fields = require_sample(sample, "The sample")
        if group_id is None:
            group_id = uuid4().hex
        job = Job(str(group_id), int(sample_index), int(repeat_index), fields)
        (episode,) = [episode async for episode in self._episodes([job], runner, Plan.of(options), 1)]
        return episode

    def stream_groups(
        self,
        samples: Source[Sample],
        runner: Runners,
        *,
        n: int = 1,
        concurrency: int = DEFAULT_CONCURRENCY,
        keep: Keep | None = None,
        give_up_after: int = 256,
        **options: Unpack[EpisodeOptions],
    ) -> AsyncGenerator[Group]:
        """Groups as they finish, from a source that may be endless. Closing the stream cancels the rest.

        Raises `BatchFailed` after `give_up_after` groups in a row that failed whole or that `keep` refused.
        """
        require_several(samples)
        groups = self._groups(samples, runner, n, concurrency, options, lambda episode: None)
        return kept_groups(groups, Sieve(keep, give_up_after))

    def buffer(
        self,
        samples: Source[Sample],
        runner: Runners,
        *,
        n: int = 1,
        concurrency: int = DEFAULT_CONCURRENCY,
        capacity: int = 256,
        max_staleness: int | None = 1,
        keep: Keep | None = None,
        give_up_after: int = 256,
        state: Mapping[str, Any] | None = None,
        **options: Unpack[EpisodeOptions],
    ) -> AbstractAsyncContextManager[Buffer]:
        """Runs groups ahead of a trainer, also while that blocks this loop. Leaving the block ends them.

        So the source, the runner, the scorer and `keep` run on another loop, in another thread. They must
        not use what belongs to this one, such as this client.

        Python cannot end a thread. So a plain function whose episode is stopped, as stale or at the block's
        end, loses its session but runs on until it returns, and no longer counts towards `concurrency`.
        """
        require_several(samples)
        start = Position.of(state)
        plan = _plan_for_groups(options)
        expectation = Expectation(
            plan.session.weight_version, start.weight_version, has_adapter=plan.has_adapter
        )
        stock = Stock(Backlog(capacity, max_staleness, start), expectation)
        control = Control(self._control.url, self._control.admin_key, self._control.patience)
        watch = WeightsWatch(stock, control)
        rollout = Rollout(Sessions(control), runner, plan, buffers_label=watch.label)
        sieve = Sieve(keep, give_up_after)
        return self._supplied(Supplier(stock, start.rest_of(samples), rollout, watch, sieve, n, concurrency))

    async def run_batch(
        self,
        samples: Iterable[Sample],
        runner: Runners,
        *,
        n: int = 1,
        concurrency: int = DEFAULT_CONCURRENCY,
        progress: bool = False,
        **options: Unpack[EpisodeOptions],
    ) -> Batch:
        """One episode for each sample and repeat, in order. Raises `BatchFailed` if all of them fail."""
        require_several(samples)
        checked = [require_sample(sample, f"Sample {index}") for index, sample in enumerate(samples)]
        require_count(n, "n")
        with progress_bar(len(checked) * n, shown=progress) as advance:
            stream = self._groups(checked, runner, n, concurrency, options, advance)
            # First, so that a wrong URL or key shows at once, and finished episodes need nothing more.
            await self.vocabulary()
            groups = [group async for group in stream]
        vocabulary = await self._vocabulary_of(groups)
        batch = Batch.from_groups(sorted(groups, key=lambda group: group.sample_index), vocabulary)
        report_failures(batch)
        return batch

    async def vocabulary(self) -> Vocabulary:
        """The text of each token id. It is fetched once, and again when a batch is of another model."""
        if self._vocabulary is None:
            self._vocabulary = await self._control.read(Vocabulary, "GET", "/vocabulary")
        return self._vocabulary

    async def _vocabulary_of(self, groups: list[Group]) -> Vocabulary:
        """The gateway may have been restarted with another model since the last batch."""
        models = {episode.model for group in groups for episode in group.episodes if episode.model}
        if self._last_models and models - self._last_models:
            self._vocabulary = None
        self._last_models = models or self._last_models
        try:
            return await self.vocabulary()
        except RolloutError as error:
            logger.warning("The batch has its token ids but not their text. %s", error)
            return Vocabulary()

    async def list_sessions(self) -> list[SessionSummary]:
        """All that the gateway holds, whoever made them."""
        page = await self._control.read(SessionPage, "GET", "/sessions")
        found = page.sessions
        while page.next_cursor is not None:
            page = await self._control.read(
                SessionPage, "GET", "/sessions", params={"cursor": page.next_cursor}
            )
            found += page.sessions
        return found

    async def abort(self, session: Session | str) -> None:
        """Closes the session without rows. Its agent's next request is refused."""
        await self._control.send("POST", f"{path_of(session)}/abort")

    async def list_engines(self) -> list[dict[str, Any]]:
        return (await self._control.read(dict[str, list[dict[str, Any]]], "GET", "/engines"))["engines"]

    async def add_engine(self, url: str) -> None:
        await self._control.send("POST", "/engines", body={"url": url})

    async def remove_engine(self, url: str) -> None:
        await self._control.send("DELETE", "/engines", params={"url": url})

    def _episodes(
        self, jobs: Source[Job], runner: Runners, plan: Plan, concurrency: int
    ) -> AsyncGenerator[Episode]:
        """All episodes but a buffer's start here, those of `rollout-gateway run` too."""
        require_count(concurrency, "concurrency")
        return self._scheduler.episodes(Rollout(self._sessions, runner, plan), jobs, concurrency)

    def _groups(
        self,
        samples: Source[Sample],
        runner: Runners,
        n: int,
        concurrency: int,
        options: EpisodeOptions,
        on_episode: Callable[[Episode], object],
    ) -> AsyncGenerator[Group]:
        require_count(n, "n")
        plan = _plan_for_groups(options)
        episodes = self._episodes(jobs_of(samples, n), runner, plan, concurrency)
        return groups_of(episodes, n, on_episode, plan.advantage)

    @asynccontextmanager
    async def _supplied(self, supplier: Supplier) -> AsyncIterator[Buffer]:
        # First, so that a wrong URL or key shows at once.
        supplier.stock.vocabulary = await self.vocabulary()
        async with self._loop_for_buffer() as loop:
            supplier.start(loop)
            self._suppliers.add(supplier)
            try:
                yield Buffer(supplier.stock)
            finally:
                await supplier.close()

    def _loop_for_buffer(self) -> AbstractAsyncContextManager[asyncio.AbstractEventLoop]:
        return background_loop()


def _plan_for_groups(options: EpisodeOptions) -> Plan:
    if options.get("session_id") is not None:
        raise TypeError("session_id names one session, so only session() and run_episode take it")
    return Plan.of(options)
