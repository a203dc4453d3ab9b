"""A TCP link on loopback that a test can stall, cut or point at another server."""

import asyncio
from contextlib import suppress


class Link:
    def __init__(self, target_port):
        self.target_port = target_port
        """For new connections. Those that are open stay where they are, as with a name in DNS."""
        self.stall_at = None
        """Bytes on their way to the target that stall the whole link, just before they would pass."""
        self.stalled = asyncio.Event()
        self._open = asyncio.Event()
        self._open.set()
        self._writers = set()

    def resume(self):
        self.stall_at = None
        self._open.set()

    def cut(self):
        for writer in self._writers:
            writer.transport.abort()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.resume()
        self.cut()

    async def _serve(self, reader, writer):
        writers = [writer]
        # Python 3.11 logs a traceback for each handler that ends as cancelled.
        with suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.target_port)
            writers.append(far_writer)
            self._writers.update(writers)
            await asyncio.gather(self._carry(reader, far_writer), self._carry(far_reader, writer))
        for one in writers:
            self._writers.discard(one)
            one.close()

    async def _carry(self, reader, writer):
        while data := await reader.read(2**20):
            if self.stall_at and self.stall_at in data:
                self._open.clear()
                self.stalled.set()
            await self._open.wait()
            writer.write(data)
        writer.close()
