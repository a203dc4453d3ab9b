"""Sends the scripts that fall due together in one write, since a round trip costs more than its script."""

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple

from redis.exceptions import MasterDownError, NoScriptError, ReadOnlyError

# What a primary answers once another has taken its place. It keeps its connections open.
REPLACED = (ReadOnlyError, MasterDownError)


class _Call(NamedTuple):
    script: Any
    key: str
    arguments: Sequence[object]
    result: "asyncio.Future[Any]"


class Batcher:
    """Nothing waits to be batched: a batch is what came in while the one before it was under way."""

    def __init__(self, client: Any, seconds: float) -> None:
        """Nobody else may use `client`, since its connection is dropped after a failover."""
        self._client, self._seconds = client, seconds
        self._due: list[_Call] = []
        self._sender: asyncio.Task[None] | None = None

    def run(self, script: Any, key: str, arguments: Sequence[object]) -> "asyncio.Future[Any]":
        call = _Call(script, key, arguments, asyncio.get_running_loop().create_future())
        self._due.append(call)
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send_all())
        return call.result

    async def _send_all(self) -> None:
        while calls := [call for call in self._due if not call.result.cancelled()]:
            self._due = []
            try:
                async with asyncio.timeout(self._seconds):
                    outcomes = await self._send_to_primary(calls)
            except Exception as error:
                outcomes = [error] * len(calls)
            for call, outcome in zip(calls, outcomes, strict=True):
                if call.result.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    call.result.set_exception(outcome)
                else:
                    call.result.set_result(outcome)

    async def _send_to_primary(self, calls: list[_Call]) -> list[Any]:
        outcomes = await self._send(calls)
        if refused := _failed_with(REPLACED, outcomes):
            await self._client.connection_pool.disconnect()
            await self._send_again(refused, calls, outcomes)
        return outcomes

    async def _send(self, calls: list[_Call]) -> list[Any]:
        pipeline = self._client.pipeline(transaction=False)
        for call in calls:
            pipeline.execute_command("EVALSHA", call.script.sha, 1, call.key, *call.arguments)
        outcomes: list[Any] = await pipeline.execute(raise_on_error=False)
        if unknown := _failed_with((NoScriptError,), outcomes):
            for script in {calls[index].script for index in unknown}:
                await self._client.script_load(script.script)
            await self._send_again(unknown, calls, outcomes)
        return outcomes

    async def _send_again(self, indices: list[int], calls: list[_Call], outcomes: list[Any]) -> None:
        for index, outcome in zip(indices, await self._send([calls[i] for i in indices]), strict=True):
            outcomes[index] = outcome


def _failed_with(errors: tuple[type[Exception], ...], outcomes: list[Any]) -> list[int]:
    return [index for index, outcome in enumerate(outcomes) if isinstance(outcome, errors)]
