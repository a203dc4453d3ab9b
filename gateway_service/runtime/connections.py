"""Hypercorn's connections, with two additions. Each gives its requests a `Peer`, and frees its file once the
client has closed it, where Hypercorn would wait for its idle timeout."""

import hypercorn.asyncio.run
from hypercorn.asyncio.tcp_server import TCPServer

from gateway_service.runtime.peer import Peer


class _Connection(TCPServer):
    _is_left = False

    async def run(self) -> None:
        if not self.writer.is_closing():
            self.state = {**self.state, "peer": Peer(self.writer.get_extra_info("socket"))}
            await super().run()

    async def _read_data(self) -> None:
        await super()._read_data()
        self._is_left = True
        await self.idle_task.stop()

    async def _idle_timeout(self) -> None:
        if not self._is_left:
            await super()._idle_timeout()


def adapt_connections() -> None:
    vars(hypercorn.asyncio.run)["TCPServer"] = _Connection
