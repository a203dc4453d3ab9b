"""Pushes weights, and pushes them again to a worker that restarts."""

import logging
from collections.abc import Sequence
from os import PathLike
from time import monotonic
from typing import Self

from client_sdk.errors import RolloutError
from client_sdk.export.attendant import Attendant
from client_sdk.export.engine_admin import Unreachable, Weights, Worker, engine_urls, last_pushed
from client_sdk.export.push_order import Order

logger = logging.getLogger(__name__)

RESTART_SECONDS = 540


class WeightKeeper:
    """From its first `push` until `close`, it repeats the last push on a worker that comes back without it.

    `admin_key` and `api_key` are SGLang's `--admin-api-key` and `--api-key`. The second only reads labels.
    A push waits `restart_seconds` if all workers are down, and `timeout` for each request to one.
    """

    def __init__(
        self,
        engines: str | Sequence[str],
        *,
        admin_key: str | None = None,
        api_key: str | None = None,
        restart_seconds: float = RESTART_SECONDS,
        poll_seconds: float = 1,
        timeout: float = 1800,
    ) -> None:
        if not restart_seconds >= 0:
            raise ValueError(f"restart_seconds must be 0 or more, not {restart_seconds!r}.")
        # SGLang closes a connection that is idle for 5 s, which would look like a restart.
        if not 0 < poll_seconds <= 4:
            raise ValueError(f"poll_seconds must be over 0 and at most 4, not {poll_seconds!r}.")
        self._workers = [Worker(url, admin_key, timeout) for url in dict.fromkeys(engine_urls(engines))]
        self._api_key = api_key
        self._restart_seconds = restart_seconds
        self._poll_seconds = poll_seconds
        self._attendants: list[Attendant] = []
        self._kept: list[Weights] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def push(
        self,
        folder: str | PathLike[str],
        version: str | int,
        *,
        worker_folder: str | PathLike[str] | None = None,
        adapter: str | None = None,
    ) -> None:
        """As `push_weights`, but after the first push, a worker that is down gets it when it is back.

        The folder must stay until the next push of the model, or of that adapter, has returned.
        """
        weights = Weights.checked(folder, version, worker_folder, adapter)
        others = [kept for kept in self._kept if kept.adapter != adapter]
        is_first = not self._attendants
        try:
            if is_first:
                self._start()
            order = Order([*others, weights], {each.url for each in self._attendants if not each.is_away})
            for attendant in self._attendants:
                last_pushed[attendant.url] = weights
                attendant.give(order)
            self._await(order, is_first)
        except BaseException:
            # What failed to load must not be loaded later, behind the caller's back.
            for attendant in self._attendants:
                attendant.give(None)
            if is_first:
                self.close()
            raise
        self._kept = order.weights

    def close(self) -> None:
        """Stops watching, and forgets what was pushed. The workers keep the weights that they have."""
        attendants, self._attendants, self._kept = self._attendants, [], []
        for attendant in attendants:
            attendant.stop()
        for attendant in attendants:
            attendant.join()

    def _start(self) -> None:
        for worker in self._workers:
            attendant = Attendant(worker, self._api_key, self._poll_seconds)
            attendant.start()
            self._attendants.append(attendant)

    def _await(self, order: Order, is_first: bool) -> None:
        failures = self._failures(order, is_first)
        for failure in failures:
            logger.warning("%s It gets the weights %r when it is back.", failure, order.label)
        deadline = monotonic() + self._restart_seconds
        while len(failures) == len(self._workers):
            if (left := deadline - monotonic()) <= 0:
                raise RolloutError(
                    f"No worker came back for the weights {order.label!r} within restart_seconds="
                    f"{self._restart_seconds:g}. {failures[0]}"
                )
            with order.changed:
                order.changed.wait(min(left, self._poll_seconds))
            failures = self._failures(order, is_first)

    def _failures(self, order: Order, is_first: bool) -> list[RolloutError]:
        """Waits until each worker has the weights or is down. Any other failure is raised."""
        with order.changed:
            while not all(each.url in order.outcomes or each.is_away for each in self._attendants):
                order.changed.wait(self._poll_seconds)
            outcomes = [
                order.outcomes.get(each.url, Unreachable(f"The worker at {each.url} does not answer."))
                for each in self._attendants
            ]
        if not outcomes:
            raise RolloutError("The keeper was closed during the push.")
        failures = [outcome for outcome in outcomes if outcome]
        for failure in failures:
            if is_first or not isinstance(failure, Unreachable):
                raise RolloutError(str(failure))
        return failures
