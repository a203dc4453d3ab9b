"""The weights that one worker holds, and whether a session may be sampled from them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import structlog

from client_sdk.labels import FIRST_LABEL, counts_lower
from gateway_service.engines.base import Generation, Output
from gateway_service.engines.pushes import Pushes
from gateway_service.errors import FallenBack, Unlabelled

log = structlog.get_logger()

# A worker that has told nothing for so long may have restarted, though no connection was refused.
UNSEEN_SECONDS = 10

Ask = Callable[[], Awaitable[None]]
"""Asks the worker for its label, and calls `told` if it has one."""


class Expected(NamedTuple):
    label: str
    takes_any_push: bool = False
    """For an adapter: a worker has one label, so the trainer of another adapter may set a lower count."""


class HeldWeights:
    def __init__(self, url: str, pushes: Pushes) -> None:
        self._url, self._pushes = url, pushes
        self.label: str | None = None
        self.problem: str | None = None
        self._lacked: set[str] = set()
        """The labels that it has been reported to lack, since it has had this one."""
        self._can_be_asked = False
        self._was_away = True
        self._came_up_with: set[str] = set()
        self._seen_at = self._asked_at = 0.0
        self._asking = asyncio.Lock()

    def told(self, label: str) -> None:
        earlier, self._can_be_asked = self.label, True
        self._saw(label)
        if earlier and self._pushes.is_behind(label, earlier):
            self._report(
                f"The engine had the weights {earlier!r}, and has fallen back to {label!r}.", earlier
            )

    def lost_sight(self) -> None:
        self._was_away = True

    def oldest_allowed(self, generation: Generation) -> Expected:
        """As of now. So a push during a request does not count against its earlier tokens."""
        if generation.weight_version is None:
            return Expected(FIRST_LABEL)
        label = self._pushes.oldest_allowed(generation.weight_version, generation.session_began)
        return Expected(label, takes_any_push=generation.adapter is not None)

    def may_suit(self, expected: Expected) -> bool:
        """A router tells its label only with its tokens, so it is always worth a try."""
        return not (self._can_be_asked and self.label and self._falls_short(self.label, expected))

    async def require(self, expected: Expected, session_began: float, ask: Ask) -> None:
        if not self.may_suit(expected):
            await self._catch_up(ask)
            self._refuse_if_behind(expected)
        if self.label == expected.label:
            self._pushes.vouch_for(expected.label, session_began)

    async def vet(self, output: Output, expected: Expected, ask: Ask) -> None:
        """A worker can restart between two probes, so only the labels of the tokens are proof."""
        labels = [span.version for span in output.versions if span.start < span.end]
        if labels and not self._can_be_asked:
            self._saw(labels[-1])
        if expected.label == FIRST_LABEL:
            return
        if not labels:
            if output.reason and output.tokens.ids:
                await self._vet_unlabelled(expected, ask)
            return
        if self._falls_short(labels[0], expected):
            await self._catch_up(ask)
        if self._falls_short(labels[0], expected):
            raise self._refusal(labels[0], expected)
        # A change within one answer is a push, which only its label can show to be a step back.
        for label in labels[1:]:
            if label == FIRST_LABEL or (counts_lower(label, expected.label) and not expected.takes_any_push):
                raise self._refusal(label, expected)

    def _falls_short(self, label: str, expected: Expected) -> bool:
        if expected.takes_any_push and self._pushes.was_pushed_after(label, expected.label):
            return False
        return self._pushes.is_behind(label, expected.label)

    async def _vet_unlabelled(self, expected: Expected, ask: Ask) -> None:
        """Older versions of vLLM label no token, and may still tell which weights they have."""
        if not self._can_be_asked:
            raise Unlabelled(expected.label)
        await self._catch_up(ask)
        self._refuse_if_behind(expected)

    def _refuse_if_behind(self, expected: Expected) -> None:
        if self.label and not self.may_suit(expected):
            raise self._refusal(self.label, expected)

    async def _catch_up(self, ask: Ask) -> None:
        """The weights may have been pushed since the last probe. Turns that come together ask once."""
        wanted_at = time.monotonic()
        async with self._asking:
            if self._asked_at < wanted_at:
                before, self._asked_at = self._asked_at, time.monotonic()
                try:
                    await ask()
                    await self._pushes.share()
                except asyncio.CancelledError:
                    self._asked_at = before
                    raise

    def _saw(self, label: str) -> None:
        earlier, self.label = self.label, label
        if label != earlier:
            self.problem, self._lacked = None, set()
            if self._was_away:
                self._came_up_with.add(label)
                self._pushes.note_start(label)
            elif self._shows_a_push(earlier, label):
                self._pushes.note(label, time.time())
        self._was_away, self._seen_at = False, time.monotonic()

    def _shows_a_push(self, earlier: str | None, label: str) -> bool:
        """A label that is not new may come of a restart that no probe saw."""
        if not self._pushes.knows(label):
            return True
        # Answers come out of order, and through a router from many workers, so they show only new labels.
        if not self._can_be_asked:
            return False
        is_watched = time.monotonic() - self._seen_at < UNSEEN_SECONDS
        return earlier == FIRST_LABEL or (is_watched and label not in self._came_up_with)

    def _refusal(self, label: str, expected: Expected) -> FallenBack:
        cause = (
            f"The engine has the weights {label!r}, but a session expects {expected.label!r} or later ones."
        )
        if label == self.label and expected.label not in self._lacked:
            self._report(cause, expected.label)
        return FallenBack(f"{cause} Push them to it.")

    def _report(self, cause: str, lacked: str) -> None:
        self._lacked.add(lacked)
        self.problem = f"{cause} It gets no turns of sessions that expect later weights, until it has those."
        log.warning("engine_behind", url=self._url, problem=self.problem)
