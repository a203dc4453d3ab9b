"""How an attempt at an episode ended, and so who answers for it."""

import math

from msgspec import Struct

from client_sdk.calling import OutOfTime
from client_sdk.episode import Episode, StopReason
from client_sdk.errors import is_excused
from client_sdk.formats.values import counted
from client_sdk.records import INFRASTRUCTURE_CAUSES, Session
from client_sdk.runners.faults import is_infrastructure
from client_sdk.running.finalized import Finalized


class Ending(Struct):
    error: Exception | None = None
    """What ended the runner, or the attempt."""
    rows: Finalized | None = None
    """None if they could not be had."""
    session: Session | None = None

    @property
    def outage(self) -> str | None:
        """In words, the incidents that stand and are not the agent's doing."""
        incidents = self.rows.incidents if self.rows else {}
        causes = [
            f"{cause}: {counted(count, 'request')}"
            for cause, count in incidents.items()
            if cause in INFRASTRUCTURE_CAUSES
        ]
        if not causes:
            return self._lost_time
        return f"The infrastructure failed the agent ({', '.join(causes)}). The gateway's log says how."

    @property
    def _lost_time(self) -> str | None:
        if not isinstance(self.error, OutOfTime) or self.rows is None:
            return None
        if any(turn.waited for turn in self.rows.turns.values()):
            return "The agent ran out of time, and had spent some of it waiting for an engine to come back."
        return None

    @property
    def stop_reason(self) -> StopReason:
        if self.outage or (self.error is not None and is_infrastructure(self.error, self.session)):
            return "infrastructure"
        if self.rows and self.rows.limit:
            return self.rows.limit
        if self.error is None or is_excused(self.error):
            return "done"
        return "timeout" if isinstance(self.error, OutOfTime) else "error"

    @property
    def model_seconds(self) -> float | None:
        """For how long at least one turn was under way. None from a gateway that records no times."""
        if self.rows is None:
            return None
        intervals = set()
        for turn in self.rows.turns.values():
            if turn.began_at is None or turn.seconds is None:
                return None
            intervals.add((turn.began_at, turn.began_at + turn.seconds))
        total, reached = 0.0, -math.inf
        for start, end in sorted(intervals):
            total += max(0.0, end - max(start, reached))
            reached = max(reached, end)
        return total


def fail(episode: Episode, error: str) -> None:
    episode.status = "failed"
    episode.error = f"{error}\nBefore that: {episode.error}" if episode.error else error
