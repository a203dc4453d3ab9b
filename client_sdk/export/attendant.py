"""Sees to it that one worker has a keeper's last push. Each has its own thread, so none holds up another."""

import logging
from contextlib import suppress
from threading import Event, Thread

from msgspec.structs import replace

from client_sdk.errors import RolloutError
from client_sdk.export.engine_admin import Unreachable, Weights, Worker, last_pushed
from client_sdk.export.lifeline import Lifeline
from client_sdk.export.push_order import Order
from client_sdk.labels import FIRST_LABEL, counts_lower

logger = logging.getLogger(__name__)

SILENT_SECONDS = 30
POLLS_AFTER_A_REFUSAL = 30


class Attendant:
    def __init__(self, worker: Worker, api_key: str | None, poll_seconds: float) -> None:
        self.url = worker.url
        self._worker = worker
        self._reader = replace(worker, key=api_key or worker.key, timeout=min(worker.timeout, SILENT_SECONDS))
        self._poll_seconds = poll_seconds
        self._lifeline = Lifeline(self._reader)
        self._stopped, self._woken = Event(), Event()
        self._thread = Thread(target=self._run, name=f"weights of {self.url}", daemon=True)
        self._order: Order | None = None
        self._tried: Order | None = None
        self._given_up: Order | None = None
        # The worker's life when it was last known to hold all that it was given. None if it does not.
        self._life: int | None = None
        self._label_found: str | None = None
        self._label_given: str | None = None
        self._is_readable = True
        self._may_be_paused = False
        self._said: set[str] = set()

    @property
    def is_away(self) -> bool:
        return self._lifeline.life is None

    def start(self) -> None:
        self._lifeline.beat()
        self._life = self._lifeline.life
        self._label_found = self._label()
        Thread(target=self._lifeline.hold, args=(self._stopped, self._poll_seconds), daemon=True).start()
        self._thread.start()

    def give(self, order: Order | None) -> None:
        self._order = order
        self._woken.set()

    def stop(self) -> None:
        self._stopped.set()
        self._woken.set()

    def join(self) -> None:
        """A push that is under way must end, or the worker would stay paused."""
        while self._thread.is_alive() and not self.is_away:
            self._thread.join(self._poll_seconds)

    def _run(self) -> None:
        rest = self._poll_seconds
        while True:
            self._woken.wait(rest)
            self._woken.clear()
            if self._stopped.is_set():
                return
            rest, order = self._poll_seconds, self._order
            if order is None or order is self._given_up:
                continue
            try:
                self._attend(order)
            except Unreachable as error:
                self._say(f"{error} It gets the weights {order.label!r} if it comes back without them.")
            except RolloutError as error:
                self._say(f"The weights {order.label!r} could not be pushed again. {error}")
                rest *= POLLS_AFTER_A_REFUSAL
            except Exception as error:
                # Or a push would wait for this thread for ever.
                logger.exception("The weights of %s are not kept until the next push.", self.url)
                self._given_up = order
                order.ended(self.url, RolloutError(f"The push to {self.url} failed: {error!r}"))

    def _attend(self, order: Order) -> None:
        life = self._lifeline.life
        has_lapsed = life is None or life != self._life
        if last_pushed.get(self.url) is not order.weights[-1]:
            self._given_up = order
            order.ended(self.url, RolloutError(f"Another push to {self.url} has overtaken this one."))
        elif order is not self._tried:
            self._tried = order
            # The caller of `push` hears of it.
            with suppress(RolloutError):
                self._deliver(order, life, restoring=has_lapsed)
        elif self._is_due(order, has_lapsed):
            self._deliver(order, life, restoring=True)
            logger.warning("The weights %r were pushed again to %s.", order.label, self.url)
        else:
            self._life = life

    def _is_due(self, order: Order, has_lapsed: bool) -> bool:
        label = self._label() if self._is_readable or has_lapsed else None
        if label is None:
            return has_lapsed
        starts_with = (FIRST_LABEL, self._label_found)
        if label == order.label:
            return self._life is None or (has_lapsed and label in starts_with)
        own = (self._label_given, *(weights.label for weights in order.weights))
        is_older = label in (*starts_with, *own) or counts_lower(label, order.label)
        # A worker that ran all along cannot have fallen back. But a proxy may hide a restart.
        if label == FIRST_LABEL or (has_lapsed and is_older):
            return True
        if not has_lapsed:
            # The label may be from a restart that the lifeline has yet to notice.
            self._lifeline.beat()
            if self._lifeline.life != self._life:
                return False
        self._given_up = order
        self._say(
            f"{self.url} has the weights {label!r} in place of {order.label!r}. Someone else must have "
            "pushed them, so it is left alone until the next push."
        )
        return False

    def _label(self) -> str | None:
        try:
            label = self._reader.label()
        except Unreachable:
            raise
        except RolloutError as error:
            if self._is_readable:
                logger.warning(
                    "%s As the worker's label cannot be read, the last push is repeated whenever the "
                    "connection to it was lost. If it has an --api-key, pass that as api_key.",
                    error,
                )
            label = None
        self._is_readable = label is not None
        return label

    def _deliver(self, order: Order, life: int | None, *, restoring: bool) -> None:
        self._life = None
        try:
            if restoring:
                self._require_back(life)
            order.begun(self.url)
            self._load(order, order.weights if restoring else order.weights[-1:])
        except RolloutError as error:
            order.ended(self.url, error)
            raise
        self._life = life
        self._said.clear()
        order.ended(self.url, None)

    def _require_back(self, life: int | None) -> None:
        if life is None:
            raise Unreachable(f"Cannot reach the worker at {self.url}.")
        if self._may_be_paused:
            # It would never look warm.
            self._resume()
        self._reader.require_warm()

    def _load(self, order: Order, loads: list[Weights]) -> None:
        self._may_be_paused = True
        try:
            self._worker.pause()
            order.paused(self.url)
            self._worker.flush()
            for weights in loads:
                self._worker.load(weights)
                self._label_given = weights.label
        except RolloutError:
            with suppress(RolloutError):
                self._resume()
            raise
        self._resume()

    def _resume(self) -> None:
        self._worker.resume()
        self._may_be_paused = False

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning("%s", message)
