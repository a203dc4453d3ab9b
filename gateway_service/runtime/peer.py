"""Asks the kernel whether the other end of a connection is still there.

A replica that was frozen or cut off comes back to turns that the balancer has long sent elsewhere. The event
loop may tell of the engine's reply before it tells of the hang-up, and after a cut no hang-up ever arrives.
"""

import asyncio
import socket
import struct
import sys
from contextlib import suppress

# A cut shows after 2 s, well before a balancer gives up on the replica. The connection ends after 4 minutes.
PROBE_SECONDS, MOST_PROBES = 2, 120
POLL_SECONDS = 0.05
# The start of Linux's `struct tcp_info`: the state, and how many retransmissions and probes have no answer.
TCP_INFO = struct.Struct("BxBB")
UNKNOWN, ESTABLISHED = 0, 1


class Peer:
    """One that nothing is known of never leaves: under another server, off Linux, and in some sandboxes."""

    def __init__(self, connection: socket.socket | None = None) -> None:
        self._connection = None
        if sys.platform == "linux" and connection:
            with suppress(OSError):
                if _facts_of(connection)[0] != UNKNOWN:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, PROBE_SECONDS)
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, PROBE_SECONDS)
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, MOST_PROBES)
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                    self._connection = connection

    async def has_left(self) -> bool:
        """Waits while the peer does not answer."""
        if self._connection is None:
            return False
        while self._connection.fileno() >= 0:
            state, retransmissions, probes = _facts_of(self._connection)
            if state != ESTABLISHED:
                break
            if not retransmissions and not probes:
                return False
            await asyncio.sleep(POLL_SECONDS)
        return True


def _facts_of(connection: socket.socket) -> tuple[int, ...]:
    return TCP_INFO.unpack(connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, TCP_INFO.size))
