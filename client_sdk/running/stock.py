"""What a buffer's two sides share: the trainer's threads take from it, and the supplier's loop fills it."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import fmean

from msgspec.structs import replace

from client_sdk.batch import Batch
from client_sdk.episode import Episode, Group
from client_sdk.errors import BatchFailed, SamplesExhausted
from client_sdk.formats.values import counted, printable
from client_sdk.labels import FIRST_LABEL
from client_sdk.records import Vocabulary
from client_sdk.running.backlog import Backlog, Entry
from client_sdk.running.expectation import Expectation
from client_sdk.running.options import require_count
from client_sdk.running.position import Position
from client_sdk.running.scheduler import report_failures
from client_sdk.running.sieve import has_failed
from client_sdk.running.wakeups import Wakeups

# A sample that is lost this often while others succeed is itself the cause, and would hold a place for ever.
MOST_OUTAGES = 8
ANSWER_SECONDS = 1.0

logger = logging.getLogger(__name__)


class Stock:
    """Hold `lock` to touch `backlog` or `expectation`. The methods take it themselves."""

    def __init__(self, backlog: Backlog, expectation: Expectation) -> None:
        self.backlog = backlog
        self.expectation = expectation
        self.lock = threading.RLock()
        self._heard = threading.Condition(self.lock)
        self.vocabulary = Vocabulary()
        self.wakeups = Wakeups()
        self._error: BaseException | None = None
        self._source_error: Exception | None = None
        self._counts = Counter(dict.fromkeys(("given", "not_kept", "failed", "stale", "lost"), 0))
        self._last_ages = [0]
        self._waited_seconds = 0.0
        # Dropped as failed since a group last succeeded: a broken runner must not use these samples up.
        self._failing: list[int] = []
        self._last_failed = Group([])
        self._succeeded = 0
        self._put_aside: list[int] = []

    def finish(self, entry: Entry, group: Group, *, kept: bool) -> None:
        with self.lock:
            if entry not in self.backlog.held:
                return  # It went stale at the last moment.
            lost = [episode for episode in group.episodes if episode.stop_reason == "infrastructure"]
            if lost and not (kept and group.rewards):
                self._lose(entry, lost[0])
                return
            self.backlog.finish(entry, group)
            if not has_failed(group):
                self._succeeded += 1
                self._failing.clear()
            if not kept:
                self._drop(entry, group)

    def end_source(self, error: Exception | None = None) -> None:
        """`take` raises the error once it has given out what was drawn before."""
        with self.lock:
            self.backlog.source_has_ended = True
            self._source_error = error

    def end(self, error: BaseException) -> None:
        """From now on `take` raises the first error that came here."""
        with self.lock:
            if self._error is None:
                self._error = error
        self.wakeups.announce()

    @property
    def has_ended(self) -> bool:
        return self._error is not None

    @contextmanager
    def asking(self, k: int) -> Iterator[Callable[[], Batch | None]]:
        """Gives a function that never waits, so nothing can cancel it between taking groups and returning."""
        require_count(k, "k")
        if k > self.backlog.capacity:
            raise ValueError(f"take({k}) needs a capacity of at least {k}, not {self.backlog.capacity}")
        began = time.monotonic()

        def try_to_take() -> Batch | None:
            with self.lock:
                batch = self._take(k)
                if batch is not None:
                    # Under the same lock, or these groups would count as both taken and asked for.
                    del self.backlog.asked[try_to_take]
                return batch

        try:
            with self.lock:
                self.backlog.asked[try_to_take] = k
            self.wakeups.announce()
            yield try_to_take
        finally:
            with self.lock:
                self.backlog.asked.pop(try_to_take, None)
                self._waited_seconds += time.monotonic() - began

    def step(self, label: str | None) -> None:
        with self.lock:
            stale = self.backlog.advance()
            self._counts["stale"] += len(stale)
            if self.expectation.step(label):
                self._run_again()
        self.wakeups.announce()
        for entry in stale:
            if entry.group is None and entry.times_stale:
                logger.warning(
                    "Sample %d has gone stale %d times before it finished. If its agent hangs, set timeout.",
                    entry.index,
                    entry.times_stale + 1,
                )

    def hear(self, latest: str | None, asked_at: float) -> None:
        with self.lock:
            if self.expectation.hear(latest, asked_at):
                self._run_again()
            self._heard.notify_all()
        self.wakeups.announce()

    def stats(self) -> dict[str, float]:
        with self.lock:
            ready = sum(entry.group is not None for entry in self.backlog.held)
            figures = {
                "step": self.backlog.step,
                "running": len(self.backlog.held) - ready,
                "ready": ready,
                **self._counts,
                "staleness/mean": fmean(self._last_ages),
                "staleness/max": max(self._last_ages),
                "waited_seconds": self._waited_seconds,
            }
        return {f"buffer/{name}": value for name, value in figures.items()}

    def position(self) -> Position:
        with self.lock:
            expectation = self.expectation
            if expectation.label == FIRST_LABEL and not self.has_ended:
                # Just after the first push, that label would let a resumed run take the first weights.
                self._heard.wait_for(lambda: expectation.is_settled, ANSWER_SECONDS)
            position = self.backlog.position(also_pending=self._failing + self._put_aside)
            return replace(position, weight_version=expectation.label)

    def _run_again(self) -> None:
        begun = [entry for entry in self.backlog.held if entry.group is None and entry.begun_step is not None]
        for entry in begun:
            self.backlog.requeue(entry)
        self._counts["stale"] += len(begun)

    def _take(self, k: int) -> Batch | None:
        if self._error is not None:
            raise self._error
        while chosen := self.backlog.choose(k):
            groups = {entry: entry.group for entry in chosen if entry.group is not None}
            self.wakeups.announce()
            if not all(map(has_failed, groups.values())):
                return self._give(groups)
            for entry, group in groups.items():
                self._drop(entry, group)
        if self.backlog.is_exhausted:
            raise self._last_word()
        return None

    def _give(self, groups: dict[Entry, Group]) -> Batch:
        batch = Batch.from_groups(groups.values(), self.vocabulary)
        report_failures(batch)
        self._last_ages = [self.backlog.age_of(entry) for entry in groups]
        self._counts["given"] += len(groups)
        self.backlog.give(list(groups))
        return batch

    def _lose(self, entry: Entry, lost: Episode) -> None:
        entry.outages |= {self._succeeded}
        if len(entry.outages) < MOST_OUTAGES:
            self.backlog.requeue(entry)
            self._counts["lost"] += 1
            logger.warning(
                "Sample %d was lost to the infrastructure, and runs again: %s", entry.index, _cause(lost)
            )
        else:
            self.backlog.drop(entry)
            self._counts["failed"] += 1
            self._put_aside.append(entry.index)
            logger.warning(
                "Sample %d is left out, since it is lost while others succeed: %s", entry.index, _cause(lost)
            )

    def _drop(self, entry: Entry, group: Group) -> None:
        self.backlog.drop(entry)
        if has_failed(group):
            self._counts["failed"] += 1
            self._failing.append(entry.index)
            self._last_failed = group
            cause = _cause(group.episodes[0])
            logger.warning("Sample %d is left out, since all its episodes failed: %s", entry.index, cause)
        else:
            self._counts["not_kept"] += 1

    def _last_word(self) -> Exception:
        if self._source_error is not None:
            return self._source_error
        if self._failing and not self._counts["given"]:
            episodes = self._last_failed.episodes
            cause = f"The source ended after {counted(len(self._failing), 'group')} that failed"
            return BatchFailed(f"{cause}. The last: {episodes[0].error}", Batch(episodes))
        return SamplesExhausted(
            f"The source has ended. This buffer gave out {counted(self._counts['given'], 'group')}; "
            f"{self._counts['not_kept']} were not kept, and {self._counts['failed']} failed."
        )


def _cause(episode: Episode) -> str:
    return printable(str(episode.error).partition("\n")[0])
