"""Stands in for Docker's DNS, which gives one address for each replica of a service."""

import asyncio
import socket
import struct

HEADER_BYTES = 12
A_RECORD, INTERNET = 1, 1
POINTER_TO_QUESTION = 0xC000 | HEADER_BYTES
ANSWER, NO_SUCH_NAME = 0x8180, 0x8183


class NameServer(asyncio.DatagramProtocol):
    def __init__(self, name):
        self.addresses = []
        self.is_away = False
        self._name = bytes([len(name)]) + name.encode() + b"\0"

    def connection_made(self, transport):
        self._transport = transport

    def datagram_received(self, query, sender):
        if self.is_away:
            return
        end = query.index(b"\0", HEADER_BYTES) + 1
        known = self.addresses and query[HEADER_BYTES:end].lower() == self._name
        wanted = known and int.from_bytes(query[end : end + 2]) == A_RECORD
        records = [
            struct.pack("!HHHIH", POINTER_TO_QUESTION, A_RECORD, INTERNET, 1, 4) + socket.inet_aton(address)
            for address in (self.addresses if wanted else ())
        ]
        header = query[:2] + struct.pack("!5H", ANSWER if known else NO_SUCH_NAME, 1, len(records), 0, 0)
        self._transport.sendto(header + query[HEADER_BYTES : end + 4] + b"".join(records), sender)
