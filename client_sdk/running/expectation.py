"""Which weights a buffer's new sessions expect. No I/O."""

import logging

from client_sdk.labels import FIRST_LABEL, counts_lower

logger = logging.getLogger(__name__)


class Expectation:
    """The methods that change `label` say whether sessions with the last one would now wait in vain."""

    def __init__(self, given: str | None, saved: str | None) -> None:
        self.label = given or saved
        self.is_settled = given is not None
        """Unless it is, the gateway must be asked before a session is made."""
        self.steps = 0
        self.found_instead: str | None = None
        """What the engines have, if that is not known to do."""
        self._is_only_saved = given is None

    def step(self, label: str | None) -> bool:
        self.steps += 1
        self.is_settled = label is not None
        return label is not None and self._adopt(label)

    def hear(self, latest: str | None) -> bool:
        """`latest` is the gateway's answer to a question that was put since the last step."""
        follows_a_push = not self.is_settled or self.found_instead == FIRST_LABEL
        self.is_settled, self._is_only_saved = True, False
        if latest is None:
            return False
        if self.label in (None, FIRST_LABEL, latest) or counts_lower(self.label, latest):
            return self._adopt(latest)
        if follows_a_push and latest != FIRST_LABEL:
            return self._adopt(latest)
        if latest != self.found_instead:
            logger.warning(
                "The engines have the weights %r, and episodes need %r or later ones. If an engine has "
                "restarted, push them again, as WeightKeeper does. If these are the weights to train on, "
                "call step(weight_version=%r).",
                latest,
                self.label,
                latest,
            )
        self.found_instead = latest
        return False

    def go_without_answer(self) -> None:
        """A gateway that has never answered may not know the session option either."""
        self.is_settled = True
        if self._is_only_saved:
            self.label = None

    def _adopt(self, label: str) -> bool:
        last, were_waiting = self.label, self.found_instead is not None
        self.label, self.found_instead, self._is_only_saved = label, None, False
        if last is None or last in (FIRST_LABEL, label) or counts_lower(last, label):
            return False
        return were_waiting or label == FIRST_LABEL or counts_lower(label, last)
