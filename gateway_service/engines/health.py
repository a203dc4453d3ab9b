"""How a worker is doing, by its probes and by its answers to real requests."""

from time import monotonic

import structlog

from gateway_service.engines.base import WorkerState

log = structlog.get_logger()

UNASKED = "The engine has not been asked yet."
FAILURES_IN_A_ROW = 3
FIRST_REST_SECONDS = 1.0
LONGEST_REST_SECONDS = 30.0
RANKS = {"ready": 0, "paused": 1, "silent": 2, "failing": 3, "down": 4, "unfit": 5}


class Health:
    def __init__(self, url: str, wait_seconds: float) -> None:
        self._url, self._wait_seconds = url, wait_seconds
        self.state: WorkerState = "down"
        self.problem: str | None = UNASKED
        self._probed: tuple[WorkerState, str | None] = self.state, self.problem
        self._ready_at = monotonic()
        self.failures = 0
        """In a row."""
        self._last_failure = ""
        self._rest_seconds = self._rests_until = 0.0

    @property
    def is_overdue(self) -> bool:
        """Whether its probes have failed for longer than a request may wait."""
        return self._probed[0] != "ready" and monotonic() - self._ready_at > self._wait_seconds

    @property
    def is_due_a_trial(self) -> bool:
        return self.state == "failing" and self._probed[0] == "ready" and monotonic() >= self._rests_until

    @property
    def rank(self) -> int:
        """The lowest gets new sessions."""
        return RANKS["ready" if self.is_due_a_trial else self.state]

    def probed(self, state: WorkerState, problem: str | None = None) -> None:
        if state == "ready":
            self._ready_at = monotonic()
        if state == "down":
            # What comes back is another process.
            self.failures = 0
        self._probed = state, problem and f"The engine {problem}."
        self._update()

    def chosen(self) -> None:
        """One trial at a time, each after a longer rest."""
        if self.is_due_a_trial:
            self._rest(min(2 * self._rest_seconds, LONGEST_REST_SECONDS))

    def succeeded(self) -> None:
        if self.failures:
            self.failures = 0
            self._update()

    def failed(self, problem: str) -> None:
        self.failures, self._last_failure = self.failures + 1, problem
        if self.failures == FAILURES_IN_A_ROW:
            self._rest(FIRST_REST_SECONDS)
        self._update()

    def _rest(self, seconds: float) -> None:
        self._rest_seconds, self._rests_until = seconds, monotonic() + seconds

    def _update(self) -> None:
        state, problem = self._probed
        if self.failures >= FAILURES_IN_A_ROW and state not in ("down", "unfit"):
            state, problem = "failing", self._last_failure
        if problem != self.problem and self.problem != UNASKED:
            log.warning("engine_state", url=self._url, state=state, problem=problem)
        self.state, self.problem = state, problem
