"""Asks the gateway which weights the engines have, for a buffer."""

import asyncio
import logging
import math
import time
from contextlib import suppress

from msgspec import Struct

from client_sdk import own_pushes
from client_sdk.errors import GatewayRefusal, InfrastructureError
from client_sdk.labels import FIRST_LABEL
from client_sdk.running.control import Control
from client_sdk.running.sessions import latest_weights
from client_sdk.running.stock import ANSWER_SECONDS, Stock
from client_sdk.warning import WarnOnce

CHECK_SECONDS = 2.0
RECHECK_SECONDS = 0.25

logger = logging.getLogger(__name__)


class Engine(Struct):
    url: str


class Engines(Struct):
    engines: list[Engine]


class WeightsWatch:
    """It asks at the start, after each step, and every few seconds in between."""

    def __init__(self, stock: Stock, control: Control) -> None:
        self._stock = stock
        self._expectation = stock.expectation
        self._control = control
        self._opened_at = time.monotonic()
        self._asked_at = -math.inf
        self._asked = asyncio.Event()
        self._failure: InfrastructureError | None = None
        self._warn_once = WarnOnce(logger)

    async def run(self) -> None:
        with self._stock.wakeups.for_loop() as wait:
            while True:
                if self._is_due():
                    await self._ask()
                else:
                    await wait()

    async def label(self, patience: float | None) -> str | None:
        """For a new session. It sits out an outage for as long as a request to make one would."""
        deadline = time.monotonic() + (self._control.patience if patience is None else patience)
        while True:
            with self._stock.lock:
                if self._expectation.is_settled:
                    return self._expectation.label
            await self._asked.wait()
            if self._failure and not self._expectation.is_settled and time.monotonic() >= deadline:
                raise InfrastructureError(str(self._failure))

    async def finish(self) -> None:
        """So that a state which is saved after the block has the last step's label."""
        with suppress(TimeoutError):
            async with asyncio.timeout(ANSWER_SECONDS):
                while not self._expectation.is_settled and not self._failure:
                    await self._asked.wait()

    def _is_due(self) -> bool:
        since = time.monotonic() - self._asked_at
        if not self._expectation.is_settled:
            return not self._failure or since >= RECHECK_SECONDS
        return since >= CHECK_SECONDS

    async def _ask(self) -> None:
        began, self._failure = time.monotonic(), None
        try:
            self._stock.hear(await self._latest(), began)
        except InfrastructureError as failure:
            self._failure = failure
        except GatewayRefusal as refusal:
            self._warn_once(
                "The gateway does not tell which weights its engines have, so after an engine's restart, "
                "episodes may come from its first weights. Upgrade the gateway. (%s)",
                refusal,
            )
            self._stock.hear(None, began)
        self._asked_at = time.monotonic()
        self._asked.set()
        self._asked.clear()

    async def _latest(self) -> str | None:
        latest = await latest_weights(self._control)
        pushed = own_pushes.since(self._opened_at)
        is_unlabelled = self._expectation.label in (None, FIRST_LABEL) and not self._expectation.is_settled
        if pushed and latest == FIRST_LABEL and is_unlabelled:
            # A restart right after the first push looks like a trainer that labels nothing.
            listed = await self._control.read(Engines, "GET", "/engines", patience=0)
            return next((pushed[engine.url] for engine in listed.engines if engine.url in pushed), latest)
        return latest
