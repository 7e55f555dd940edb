"""bare_relay.py PORT TO: the least that a proxy on uvloop can cost. It reads no message."""

import asyncio
import socket
import sys
from typing import cast

import uvloop


class End(asyncio.Protocol):
    transport: asyncio.Transport
    peer: "End"

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.peer.transport.write(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.peer.transport.close()


async def join(client: socket.socket, to: int) -> None:
    loop, front, back = asyncio.get_running_loop(), End(), End()
    front.peer, back.peer = back, front
    await loop.create_connection(lambda: back, "127.0.0.1", to)
    await loop.create_connection(lambda: front, sock=client)


async def serve(port: int, to: int) -> None:
    listener = socket.create_server(("127.0.0.1", port))
    listener.setblocking(False)
    while True:
        client, _ = await asyncio.get_running_loop().sock_accept(listener)
        await join(client, to)


uvloop.run(serve(*map(int, sys.argv[1:])))
