"""Keeps the gateway's pool to the workers that a trainer lists."""

import asyncio
import logging
from collections.abc import Iterable

from client_sdk.client import GatewayClient
from client_sdk.errors import RolloutError

logger = logging.getLogger(__name__)

# Long enough for the first episodes to be spread over all the workers that are up.
PATIENCE_SECONDS = 5
REST_SECONDS = 30


class Workers:
    def __init__(self, gateway: GatewayClient) -> None:
        self._gateway = gateway
        self._adding: dict[str, asyncio.Task[None]] = {}
        self._changing = asyncio.Lock()

    async def use(self, addresses: Iterable[str]) -> None:
        """Adds those that are new, and removes the rest. It raises only if none of them can be added."""
        urls = {address if "://" in address else f"http://{address}" for address in addresses}
        async with self._changing:
            await asyncio.gather(*map(self._remove, self._adding.keys() - urls))
            if new := {url: asyncio.create_task(self._add(url)) for url in urls - self._adding.keys()}:
                self._adding.update(new)
                await asyncio.wait(new.values(), timeout=PATIENCE_SECONDS)
            await self._wait_for_one()

    async def _wait_for_one(self) -> None:
        tasks = list(self._adding.values())
        while tasks and not any(task.done() and not task.exception() for task in tasks):
            if pending := [task for task in tasks if not task.done()]:
                await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            else:
                self._adding.clear()
                tasks[0].result()

    async def _add(self, url: str) -> None:
        try:
            await self._gateway.add_engine(url)
        except RolloutError as error:
            logger.warning("Cannot add one of the trainer's workers, and will try again: %s", error)
            asyncio.get_running_loop().call_later(REST_SECONDS, self._forget, url, asyncio.current_task())
            raise

    def _forget(self, url: str, failed: object) -> None:
        if self._adding.get(url) is failed:
            del self._adding[url]

    async def _remove(self, url: str) -> None:
        adding = self._adding[url]
        if not adding.done():
            adding.cancel()
            del self._adding[url]
        await self._gateway.remove_engine(url)
        self._adding.pop(url, None)
