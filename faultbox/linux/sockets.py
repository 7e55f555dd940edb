"""Socket addresses as the kernel writes them, and who listens where."""

import contextlib
import socket
import struct
from collections.abc import Callable, Iterator
from typing import Any

from faultbox.model.addresses import Address, Transport

_MAPPED_PREFIX = bytes(10) + b"\xff\xff"
TRANSPORTS: dict[int, Transport] = {socket.SOCK_STREAM: "tcp", socket.SOCK_DGRAM: "udp"}


def host_text(packed: bytes) -> str:
    packed = packed.removeprefix(_MAPPED_PREFIX)
    return socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed)


def parse_sockaddr(transport: Transport, raw: bytes) -> Address | None:
    """None unless `raw` is an IPv4 or IPv6 address."""
    if len(raw) < 8:
        return None
    family, port = struct.unpack_from("=H", raw)[0], int.from_bytes(raw[2:4])
    if family == socket.AF_INET:
        return Address(transport, host_text(raw[4:8]), port)
    if family == socket.AF_INET6 and len(raw) >= 24:
        return Address(transport, host_text(raw[8:24]), port)
    return None


def address_of(transport: Transport, getter: Callable[[], Any]) -> Address | None:
    """The result of a socket's `getpeername` or `getsockname`, if it is an IP address."""
    try:
        name = getter()
    except OSError:
        return None
    if not isinstance(name, tuple) or not isinstance(name[0], str):
        return None
    host = name[0].partition("%")[0]
    return Address(transport, host.removeprefix("::ffff:") if "." in host else host, name[1])


@contextlib.contextmanager
def borrowed(descriptor: int) -> Iterator[socket.socket]:
    """A socket object that leaves the descriptor open."""
    view = socket.socket(fileno=descriptor)
    try:
        yield view
    finally:
        view.detach()
