"""Watches one worker for a keeper, and repeats the last push if the worker has lost it."""

import logging
import time
from contextlib import closing
from threading import Event, Lock, Thread

from msgspec.structs import replace

from client_sdk import own_pushes
from client_sdk.errors import RolloutError
from client_sdk.export.engine_admin import Unreachable, Weights, Worker
from client_sdk.export.lockstep import Lockstep
from client_sdk.labels import FIRST_LABEL

logger = logging.getLogger(__name__)

SILENT_SECONDS = 15
POLLS_AFTER_A_REFUSAL = 30


class Attendant:
    """It asks for the label on one connection. Losing that shows a restart even if the label is locked."""

    def __init__(self, worker: Worker, api_key: str | None, poll_seconds: float) -> None:
        self._worker = worker
        self._impatient = replace(worker, timeout=min(worker.timeout, SILENT_SECONDS))
        self._reader = replace(self._impatient, key=api_key or worker.key)
        self._connection = self._reader.connection()
        self._kept: list[Weights] = []
        self._kept_since = 0.0
        self._was_away = False
        self._missed_a_push = False
        self._repeating = Lock()
        self._stopped = Event()
        found = self._label()
        if found is None:
            logger.warning(
                "The label of %s cannot be read, so the last push is repeated whenever the connection to it "
                "was lost. If it has an --api-key, see that api_key is that key.",
                worker.url,
            )
        self._replaceable = {FIRST_LABEL, found}
        self._thread = Thread(target=self._run, args=[poll_seconds], name=worker.url, daemon=True)
        self._thread.start()

    def keep(self, kept: list[Weights]) -> None:
        """From now on it repeats these, or nothing. This waits for a repeat that is under way."""
        with self._repeating:
            self._kept, self._kept_since = kept, time.monotonic()
            self._replaceable.update(weights.label for weights in kept)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def begin_push(self, kept: list[Weights]) -> list[Weights]:
        """Gives those that the worker needs, or raises `Unreachable` before any worker is paused for it."""
        needs_all = self._was_away or self._missed_a_push
        self._was_away, self._missed_a_push = False, True
        if not needs_all:
            self._impatient.require_answer()
            return kept[-1:]
        # A worker that was cut off in a push is still paused, and would never look warm.
        self._impatient.resume()
        self._impatient.require_warm()
        return kept

    def end_push(self) -> None:
        self._missed_a_push = False

    def _run(self, poll_seconds: float) -> None:
        rest, last_warning = poll_seconds, None
        with closing(self._connection):
            while not self._stopped.wait(rest):
                try:
                    self._look()
                    rest, last_warning = poll_seconds, None
                except RolloutError as error:
                    rest = poll_seconds * (1 if isinstance(error, Unreachable) else POLLS_AFTER_A_REFUSAL)
                    if (kept := self._kept) and type(error) is not last_warning:
                        last_warning = type(error)
                        logger.warning("%s The keeper of the weights %r tries again.", error, kept[-1].label)

    def _look(self) -> None:
        kept, label = self._kept, self._label()
        # Otherwise a push is under way, or was when the label was read.
        if kept and kept is self._kept:
            with self._repeating:
                if kept is self._kept:
                    self._attend(label)

    def _attend(self, label: str | None) -> None:
        url, last = self._worker.url, self._kept[-1].label
        is_in_doubt = self._was_away or self._missed_a_push
        if url in own_pushes.since(self._kept_since):
            self._kept = []
        elif label == last and not self._missed_a_push:
            self._was_away = False
        elif label == FIRST_LABEL or (is_in_doubt and (label is None or label in self._replaceable)):
            self._repeat()
            logger.warning("The weights %r were pushed again to %s.", last, url)
        elif label is not None:
            self._kept = []
            logger.warning(
                "%s has the weights %r in place of %r. Someone else must have pushed them, so it is left "
                "alone until the next push.",
                url,
                label,
                last,
            )

    def _repeat(self) -> None:
        self._missed_a_push = True
        needed = self.begin_push(self._kept)
        Lockstep([self._worker]).while_paused(lambda worker: worker.load(*needed))
        self.end_push()
        # The worker may have closed the connection, which was idle meanwhile.
        self._connection.close()
        self._label()

    def _label(self) -> str | None:
        try:
            return self._reader.label(self._connection)
        except Unreachable:
            self._connection.close()
            self._was_away = True
            raise
