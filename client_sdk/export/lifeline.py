"""Tells that a worker may have restarted, with no key: a connection to it does not outlive its process."""

from contextlib import suppress
from itertools import count
from threading import Event, Lock

from client_sdk.export.engine_admin import NoAnswer, Unreachable, Worker

# A worker's 503 here says only that it is paused, or warming up.
NO_WORKER_BEHIND_PROXY = (502, 504)


class Lifeline:
    """`life` is None while the worker does not answer, and a new number after each lost connection."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._connection = worker.connection()
        self._lives = count()
        self._beating = Lock()
        self.life: int | None = None

    def beat(self) -> None:
        with self._beating:
            self._beat()

    def hold(self, stopped: Event, interval: float) -> None:
        while not stopped.wait(interval):
            with suppress(Unreachable):
                self.beat()
        with self._beating:
            self._connection.close()

    def _beat(self) -> None:
        try:
            self._ask()
        except Unreachable as error:
            if self.life is None or isinstance(error, NoAnswer):
                self.life = None
                raise
            # The worker may be up all the same, and a push must then wait for it.
            self.life = next(self._lives)
            try:
                self._ask()
            except Unreachable:
                self.life = None
                raise
        if self.life is None:
            self.life = next(self._lives)

    def _ask(self) -> None:
        """Any answer will do, such as the 404 of a release that lacks the route."""
        try:
            status, _ = self._worker.ask_on(self._connection, "/ready")
            if status in NO_WORKER_BEHIND_PROXY:
                raise Unreachable(f"{self._worker.url}/ready answered {status}.")
        except Unreachable:
            self._connection.close()
            raise
