"""Pushes weights as a trainer does, and notes when."""

import asyncio
import time

from client_sdk.export import WeightKeeper
from client_sdk.labels import FIRST_LABEL


class Trainer:
    def __init__(self, engine_urls, key, folder):
        self._keeper, self._folder = WeightKeeper(engine_urls, admin_key=key), folder
        self.version = FIRST_LABEL
        self.left_behind = {}
        """For each version, when the push of the next one returned."""

    async def push(self):
        await asyncio.to_thread(self._push, f"step-{len(self.left_behind) + 1}")

    def _push(self, version):
        self._keeper.push(self._folder / version, version)
        self.left_behind[self.version], self.version = time.time(), version

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await asyncio.to_thread(self._keeper.close)
