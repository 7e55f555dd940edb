"""One TCP connection for one exchange. Its errors read the same in every run."""

import asyncio
import errno
import os
import socket
import ssl
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from faultbox.protocols.endpoint import Endpoint

_MAX_ANSWER_BYTES = 16 * 1024 * 1024
CLOSED_EARLY = "connection closed before the answer was complete"


class ExchangeError(Exception):
    """The service did not give an answer. The text has no port, pid or time in it."""


def check_answer_size(received: int) -> None:
    if received > _MAX_ANSWER_BYTES:
        raise ExchangeError(f"the answer is larger than {_MAX_ANSWER_BYTES >> 20} MB")


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._received = 0

    def send(self, data: bytes) -> None:
        """Does not wait, so that an answer given before the request was read is still seen."""
        # A failed write closes the transport, and `receive` reports why.
        if not self._writer.is_closing():
            self._writer.write(data)

    async def receive(self) -> bytes:
        """The next bytes, or none once the peer has closed."""
        data = await self._reader.read(64 * 1024)
        self._received += len(data)
        check_answer_size(self._received)
        return data


@asynccontextmanager
async def connect(endpoint: Endpoint, *, tls: bool = False) -> AsyncIterator[Connection]:
    """With `tls`, the certificate is not verified: services under test sign their own."""
    try:
        sock = await connected_socket(endpoint)
        try:
            reader, writer = await asyncio.open_connection(
                sock=sock,
                ssl=_trusting_context() if tls else None,
                server_hostname=endpoint.host if tls else None,
            )
        except BaseException:
            sock.close()
            raise
        try:
            yield Connection(reader, writer)
        finally:
            writer.transport.abort()
    except OSError as error:
        raise ExchangeError(describe(error)) from error


async def connected_socket(endpoint: Endpoint) -> socket.socket:
    failures: list[OSError] = []
    for family, host in await addresses(endpoint.host):
        try:
            sock = await _connect_to(endpoint, family, host)
        except OSError as error:
            failures.append(error)
        else:
            return await endpoint.proxy.interpose(sock) if endpoint.proxy else sock
    # Later addresses are fallbacks; their errors depend on whether this machine has IPv6.
    raise failures[0]


async def addresses(host: str) -> list[tuple[int, str]]:
    if host.lower() == "localhost":
        return [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")]
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            socket.inet_pton(family, host)
        except (OSError, ValueError):
            continue
        return [(family, host)]
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (socket.gaierror, ValueError) as error:
        raise ExchangeError(f'cannot resolve the host "{host}"') from error
    return [(family, str(address[0])) for family, _, _, _, address in found]


async def _connect_to(endpoint: Endpoint, family: int, host: str) -> socket.socket:
    sock = endpoint.new_socket(family, socket.SOCK_STREAM)
    try:
        sock.setblocking(False)
        # The source port may be one that a service is about to bind.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        await asyncio.get_running_loop().sock_connect(sock, (host, endpoint.port))
        if sock.getsockname() == sock.getpeername():
            # Nobody listens, and the kernel picked the destination as the source port. A reset
            # leaves no TIME_WAIT entry in the way of the service's bind.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            raise OSError(errno.ECONNREFUSED, "connected to itself")
    except BaseException:
        sock.close()
        raise
    return sock


def _trusting_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


def describe(error: OSError) -> str:
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {error.reason or 'connection closed'}"
    # Which of these a reset shows up as depends on timing.
    if error.errno in (None, errno.ECONNRESET, errno.EPIPE, errno.ENOTCONN):
        return "connection reset by peer"
    return os.strerror(error.errno or 0).lower()
