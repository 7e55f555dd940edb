"""TCP and UDP mocks, which route by the first bytes of a request."""

import asyncio
import socket
from collections.abc import AsyncIterator

from faultbox.model.mocks import Response
from faultbox.targets.mock.desk import LARGEST_REQUEST, Desk, as_text

# Bytes without a newline are a whole request once the caller has been silent for this long.
_SILENCE_SECONDS = 0.05
_CHUNK = 1 << 16


class TcpServer:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk

    async def __call__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async for request in self._requests(reader):
            if not (response := await _answer(self._desk, request)):
                return
            lacks_newline = response.is_text and not response.body.endswith(b"\n")
            writer.write(response.body + b"\n" * lacks_newline)
            await writer.drain()

    async def _requests(self, reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
        pending = bytearray()
        while pending or not reader.at_eof():
            try:
                async with asyncio.timeout(_SILENCE_SECONDS if pending else None):
                    data = await reader.read(_CHUNK)
            except TimeoutError:
                data = b""
            for piece in _split_after_newlines(data):
                pending += piece
                if piece.endswith(b"\n") or (pending and not data):
                    yield bytes(pending)
                    pending.clear()
            if len(pending) > LARGEST_REQUEST:
                self._desk.record(error=f"the request is over {LARGEST_REQUEST >> 20} MiB")
                return


async def serve_datagrams(desk: Desk, sock: socket.socket) -> None:
    """One at a time, so that answers keep their order and the kernel bounds the backlog."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock.fileno(), readable.set)
    try:
        while await readable.wait():
            readable.clear()
            try:
                data, sender = sock.recvfrom(_CHUNK)
            except BlockingIOError:
                continue
            loop.remove_reader(sock.fileno())
            if (response := await _answer(desk, data)) and response.body:
                sock.sendto(response.body, sender)
            loop.add_reader(sock.fileno(), readable.set)
    finally:
        loop.remove_reader(sock.fileno())


async def _answer(desk: Desk, data: bytes) -> Response | None:
    route, text = desk.mock.prefix_route(data), as_text(data)
    if desk.interface.protocol == "tcp":
        text = text.removesuffix("\n").removesuffix("\r")
    desk.record(body=text, route=route.key if route else "", matched=str(bool(route)).lower())
    answer = route.answer if route else desk.mock.default
    request = {"method": "", "path": "", "headers": {}, "query": {}, "body": text}
    return await desk.resolve(answer, request) if answer else None


def _split_after_newlines(data: bytes) -> list[bytes]:
    *lines, rest = data.split(b"\n")
    return [*(line + b"\n" for line in lines), rest]
