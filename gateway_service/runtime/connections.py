"""Hypercorn keeps a connection that its client has closed, and so its file, until its idle timeout."""

import hypercorn.asyncio.run
from hypercorn.asyncio.tcp_server import TCPServer


class _Connection(TCPServer):
    _is_left = False

    async def _read_data(self) -> None:
        await super()._read_data()
        self._is_left = True
        await self.idle_task.stop()

    async def _idle_timeout(self) -> None:
        if not self._is_left:
            await super()._idle_timeout()


def free_closed_connections() -> None:
    vars(hypercorn.asyncio.run)["TCPServer"] = _Connection
