"""Pushes weights, and pushes them again to a worker that restarts."""

import logging
import time
from collections.abc import Sequence
from os import PathLike
from typing import Self

from client_sdk import own_pushes
from client_sdk.errors import RolloutError
from client_sdk.export.attendant import Attendant
from client_sdk.export.engine_admin import Weights, Worker, engine_urls
from client_sdk.export.lockstep import Lockstep
from client_sdk.result import finite, is_scalar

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
        if not (is_scalar(restart_seconds) and restart_seconds >= 0):
            raise ValueError(f"restart_seconds must be a number of 0 or more, not {restart_seconds!r}.")
        if finite(timeout, "timeout") <= 0:
            raise ValueError(f"timeout must be above 0 seconds, not {timeout!r}.")
        # SGLang closes a connection that is idle for 5 s, which would look like a restart.
        if not 0 < finite(poll_seconds, "poll_seconds") <= 4:
            raise ValueError(f"poll_seconds must be over 0 and at most 4, not {poll_seconds!r}.")
        self._workers = [Worker(url, admin_key, timeout) for url in dict.fromkeys(engine_urls(engines))]
        self._api_key = api_key
        self._restart_seconds = restart_seconds
        self._poll_seconds = poll_seconds
        self._attendants: dict[Worker, Attendant] = {}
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
        if version in (None, ""):
            raise ValueError(f"version must be a label or a step, not {version!r}.")
        weights = Weights.checked(folder, version, worker_folder, adapter)
        kept = [*(other for other in self._kept if other.adapter != adapter), weights]
        for worker in self._workers:
            if worker not in self._attendants:
                self._attendants[worker] = Attendant(worker, self._api_key, self._poll_seconds)
            # If this push fails, the workers may differ, and no repeat should hide that.
            self._attendants[worker].keep([])
        own_pushes.note((worker.url for worker in self._workers), weights.label)
        self._push_to_any(kept)
        self._kept = kept
        for attendant in self._attendants.values():
            attendant.keep(kept)

    def close(self) -> None:
        """Stops watching, and forgets what was pushed. The workers keep the weights that they have."""
        attendants, self._attendants, self._kept = self._attendants, {}, []
        for attendant in attendants.values():
            attendant.stop()

    def _push_to_any(self, kept: list[Weights]) -> None:
        label, outcome = kept[-1].label, self._push_once(kept)
        for absence in outcome.absences:
            logger.warning("%s It gets the weights %r when it is back.", absence, label)
        deadline = time.monotonic() + self._restart_seconds
        while not outcome.workers:
            if time.monotonic() >= deadline:
                raise RolloutError(
                    f"No worker came back for the weights {label!r} within restart_seconds="
                    f"{self._restart_seconds:g}. {outcome.absences[0]}"
                )
            time.sleep(self._poll_seconds)
            outcome = self._push_once(kept)

    def _push_once(self, kept: list[Weights]) -> Lockstep:
        needed: dict[Worker, list[Weights]] = {}

        def begin(worker: Worker) -> None:
            needed[worker] = self._attendants[worker].begin_push(kept)

        # Before the first push, a worker that is down cannot be told from a wrong URL.
        lockstep = Lockstep(self._workers, leaves_behind=bool(self._kept))
        lockstep.on_all(begin)
        lockstep.while_paused(lambda worker: worker.load(*needed[worker]))
        for worker in lockstep.workers:
            self._attendants[worker].end_push()
        return lockstep
