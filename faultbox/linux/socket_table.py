"""The sockets of a network namespace."""

import contextlib
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from faultbox.linux.procfs import ProcFS
from faultbox.linux.sockets import host_text
from faultbox.model.addresses import Address, Transport

ESTABLISHED = 1
# A listening TCP socket is in state LISTEN, and a bound UDP one in CLOSE.
WAITING = {"tcp": 10, "udp": 7}
_NETLINK_SOCK_DIAG = 4
_BY_FAMILY, _DUMP = 20, 0x301
_ERROR, _DONE = 2, 3


class Socket(NamedTuple):
    local: Address
    remote: Address
    state: int
    inode: int


def sockets_of(proc: ProcFS, pid: int | str, transport: Transport) -> Iterator[Socket]:
    """All of them, in a process's namespace."""
    for table in (transport, f"{transport}6"):
        with contextlib.suppress(FileNotFoundError):
            for line in proc.read(f"{pid}/net/{table}").decode().splitlines()[1:]:
                _, local, remote, state, *_, inode = line.split()[:10]
                ends = (_address(transport, local), _address(transport, remote))
                yield Socket(*ends, int(state, 16), int(inode))


def listeners_of(proc: ProcFS, pid: int | str, transport: Transport) -> list[Socket]:
    return [each for each in sockets_of(proc, pid, transport) if each.state == WAITING[transport]]


def own_listeners(transport: Transport) -> list[Socket]:
    """/proc walks every connection of the machine, so netlink is asked where the kernel has it."""
    if transport == "tcp":
        with contextlib.suppress(OSError):
            return list(_tcp_listeners_by_netlink())
    with contextlib.closing(ProcFS.own()) as proc:
        return listeners_of(proc, "thread-self", transport)


def _address(transport: Transport, text: str) -> Address:
    host, port = text.split(":")
    words = [int(host[start : start + 8], 16) for start in range(0, len(host), 8)]
    return Address(transport, host_text(struct.pack(f"={len(words)}I", *words)), int(port, 16))


def _tcp_listeners_by_netlink() -> Iterator[Socket]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as link:
        for family, size in ((socket.AF_INET, 4), (socket.AF_INET6, 16)):
            query = struct.pack("=BBxxI48x", family, socket.IPPROTO_TCP, 1 << WAITING["tcp"])
            link.send(struct.pack("=IHH8x", 16 + len(query), _BY_FAMILY, _DUMP) + query)
            for row in _rows(link):
                local = Address("tcp", host_text(row[8 : 8 + size]), int.from_bytes(row[4:6]))
                (inode,) = struct.unpack_from("=I", row, 68)
                yield Socket(local, Address("tcp", host_text(bytes(size)), 0), row[1], inode)


def _rows(link: socket.socket) -> Iterator[bytes]:
    while True:
        packet = link.recv(1 << 16)
        while packet:
            length, kind, error = struct.unpack_from("=IH10xi", packet)
            if kind in (_ERROR, _DONE):
                if error:
                    raise OSError(-error, "the kernel cannot list sockets")
                return
            yield packet[16:length]
            packet = packet[(length + 3) & ~3 :]
