"""Which weights a buffer's new sessions expect. No I/O."""

import logging
import time

from client_sdk import own_pushes
from client_sdk.labels import FIRST_LABEL, counts_lower

logger = logging.getLogger(__name__)


class Expectation:
    """The methods that change `label` say whether sessions with the last one would now wait in vain."""

    def __init__(self, given: str | None, saved: str | None, *, has_adapter: bool) -> None:
        """A worker has one label for all adapters, so with one, a lower count may be another trainer's."""
        self._has_adapter = has_adapter
        self.label = given or saved
        self.is_settled = given is not None
        """Unless it is, the gateway must be asked before a session is made."""
        self._stepped_at = time.monotonic()
        self._found_instead: str | None = None

    def step(self, label: str | None) -> bool:
        self._stepped_at = time.monotonic()
        self.is_settled = label is not None
        return label is not None and self._adopt(label)

    def hear(self, latest: str | None, asked_at: float) -> bool:
        """`latest` is what the gateway says that the engines have."""
        if asked_at < self._stepped_at:
            return False  # It may be from before that step's push.
        was_settled, self.is_settled = self.is_settled, True
        if latest is None:
            return False
        if self.label in (None, FIRST_LABEL, latest) or counts_lower(self.label, latest):
            return self._adopt(latest)
        # Any other label may be one that an engine restarted with, so it takes a sign of a push.
        was_pushed = (
            not was_settled
            or self._found_instead == FIRST_LABEL
            or latest in own_pushes.since(self._stepped_at).values()
        )
        if was_pushed and latest != FIRST_LABEL:
            return self._adopt(latest)
        if latest != self._found_instead and (latest == FIRST_LABEL or not self._has_adapter):
            logger.warning(
                "The engines last had the weights %r, and episodes need %r or later ones. If an engine is "
                "down or has restarted, episodes go on once it is pushed those again, as WeightKeeper does. "
                "Only if you have gone back to other weights on purpose, name them in step(weight_version=).",
                latest,
                self.label,
            )
        self._found_instead = latest
        return False

    def _adopt(self, label: str) -> bool:
        last, had_restarted = self.label, self._found_instead == FIRST_LABEL
        self.label, self._found_instead = label, None
        if last is None or last in (FIRST_LABEL, label) or counts_lower(last, label):
            return False
        return had_restarted or label == FIRST_LABEL or (counts_lower(label, last) and not self._has_adapter)
