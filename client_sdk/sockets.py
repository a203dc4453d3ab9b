"""TCP keep-alives, by which a host that has vanished differs from one that is silent."""

import socket


def keep_alive(connection: socket.socket, *, idle_seconds: int, probe_seconds: int, probes: int) -> None:
    """A value that this system cannot set stays at its default."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    values = {"TCP_KEEPIDLE": idle_seconds, "TCP_KEEPINTVL": probe_seconds, "TCP_KEEPCNT": probes}
    for name, value in values.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
