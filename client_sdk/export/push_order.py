"""One push of a keeper, as the threads that carry it out share it."""

from dataclasses import dataclass, field
from threading import Condition

from client_sdk.errors import RolloutError
from client_sdk.export.engine_admin import Weights

PAUSE_SECONDS = 5


@dataclass(eq=False)
class Order:
    """`weights` ends with it, after the last push of the model and of each other adapter."""

    weights: list[Weights]
    sampling: set[str]
    """The workers that are yet to pause."""
    outcomes: dict[str, RolloutError | None] = field(default_factory=dict)
    changed: Condition = field(default_factory=Condition)

    @property
    def label(self) -> str:
        return self.weights[-1].label

    def paused(self, url: str) -> None:
        """Waits for the others, so that no episode goes from new weights back to old ones."""
        with self.changed:
            self.sampling.discard(url)
            self.changed.notify_all()
            self.changed.wait_for(lambda: not self.sampling, PAUSE_SECONDS)
            self.sampling.clear()

    def begun(self, url: str) -> None:
        with self.changed:
            self.outcomes.pop(url, None)

    def ended(self, url: str, error: RolloutError | None) -> None:
        with self.changed:
            self.sampling.discard(url)
            self.outcomes[url] = error
            self.changed.notify_all()
