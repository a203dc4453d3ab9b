"""Takes several workers through the steps of a push together."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from client_sdk.errors import RolloutError
from client_sdk.export.engine_admin import Unreachable, Worker


class Lockstep:
    """With `leaves_behind`, a worker that is down drops out of `workers`, and the others go on."""

    def __init__(self, workers: Iterable[Worker], *, leaves_behind: bool = False) -> None:
        self.workers = list(workers)
        self.absences: list[Unreachable] = []
        self._leaves_behind = leaves_behind

    def while_paused(self, load: Callable[[Worker], None]) -> None:
        try:
            self.on_all(Worker.pause)
            self.on_all(Worker.flush)
            self.on_all(load)
        except BaseException:
            with suppress(RolloutError):
                self.on_all(Worker.resume)
            raise
        self.on_all(Worker.resume)

    def on_all(self, step: Callable[[Worker], None]) -> None:
        with ThreadPoolExecutor(len(self.workers) or 1) as pool:
            futures = [(worker, pool.submit(step, worker)) for worker in self.workers]
        for worker, future in futures:
            try:
                future.result()
            except Unreachable as absence:
                if not self._leaves_behind:
                    raise
                self.workers.remove(worker)
                self.absences.append(absence)
