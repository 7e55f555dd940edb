"""Where a blocked call sends its data, what the data is, and how to send a part of it."""

import os
import socket
import stat
import struct
from typing import NamedTuple

from faultbox.linux import sockets
from faultbox.linux.carrier import Question
from faultbox.linux.procfs import ProcFS
from faultbox.model.addresses import Address
from faultbox.model.families import FAMILIES

# The calls that can send on a socket. These two name no address and take no flags.
WRITES = ("write", "writev")
SENDS = (*WRITES, *FAMILIES["sendto"])
_IOVEC = struct.Struct("=QQ")
_MESSAGE_HEADER = struct.Struct("=QI4xQQQQ")
_MESSAGE_STRIDE = 64
_SOCKADDR_ROOM = 28
_IOV_MAX = 1024


class Buffer(NamedTuple):
    address: int
    length: int


class _MessageHeader(NamedTuple):
    name: int
    name_length: int
    iov: int
    iov_count: int
    control: int
    control_length: int


class Transfer:
    """A blocked call, seen through the caller's memory."""

    def __init__(self, proc: ProcFS, question: Question, message: int = 0) -> None:
        """`message` picks one of a sendmmsg's."""
        self._message = message
        self._proc = proc
        self._syscall = question.call.syscall
        self._thread = question.call.thread
        self._args = question.args

    def destination(self) -> bytes:
        """The sockaddr that the call names, if any."""
        match self._syscall:
            case "connect":
                address, length = self._args[1:3]
            case "sendto":
                address, length = self._args[4:6]
            case "sendmsg" | "sendmmsg":
                address, length = self._header()[:2]
            case _:
                return b""
        return self._read(address, min(length & 0xFFFFFFFF, _SOCKADDR_ROOM))

    def ends(self, descriptor: int) -> tuple[Address | None, Address | None]:
        """The peer's address and the caller's own."""
        if not _is_socket(descriptor):
            return None, None
        with sockets.borrowed(descriptor) as view:
            transport = sockets.TRANSPORTS.get(view.type)
            if transport is None or view.family not in (socket.AF_INET, socket.AF_INET6):
                return None, None
            peer = sockets.parse_sockaddr(transport, self.destination())
            peer = peer or sockets.address_of(transport, view.getpeername)
            return peer, sockets.address_of(transport, view.getsockname)

    def buffers(self) -> list[Buffer]:
        match self._syscall:
            case "write" | "pwrite64" | "sendto" | "read" | "pread64":
                return [Buffer(*self._args[1:3])]
            case "writev" | "pwritev" | "pwritev2" | "readv" | "preadv" | "preadv2":
                vector, count = self._args[1:3]
            case "sendmsg" | "sendmmsg":
                vector, count = self._header()[2:4]
            case _:
                return []
        raw = self._read(vector, min(count, _IOV_MAX) * _IOVEC.size)
        whole = len(raw) - len(raw) % _IOVEC.size
        return [Buffer(*pair) for pair in _IOVEC.iter_unpack(raw[:whole])]

    def divisible_size(self, descriptor: int) -> int:
        """The bytes on offer; 0 for a datagram or a message with descriptors, which go whole."""
        if _is_socket(descriptor):
            with sockets.borrowed(descriptor) as view:
                if view.type != socket.SOCK_STREAM:
                    return 0
        if self._syscall == "sendmsg" and self._header().control_length:
            return 0
        return sum(buffer.length for buffer in self.buffers())

    def data(self, limit: int) -> bytes:
        data = b""
        for address, length in self.buffers():
            if len(data) < limit:
                data += self._read(address, min(length, limit - len(data)))
        return data

    def write(self, descriptor: int, data: bytes) -> int:
        """Makes the same call with other data. May block, as the caller's would have."""
        offset = struct.unpack("=q", struct.pack("=Q", self._args[3]))[0]
        match self._syscall:
            case "pwrite64" | "pwritev":
                return os.pwrite(descriptor, data, offset)
            case "pwritev2":
                return os.pwritev(descriptor, [data], offset, self._args[5] & 0x7FFFFFFF)
            case "sendto" | "sendmsg":
                flags = self._args[3 if self._syscall == "sendto" else 2] & 0x7FFFFFFF
                with sockets.borrowed(descriptor) as view:
                    return view.send(data, flags)
        return os.write(descriptor, data)

    def _header(self) -> _MessageHeader:
        raw = self._read(self._args[1] + self._message * _MESSAGE_STRIDE, _MESSAGE_HEADER.size)
        return _MessageHeader(*_MESSAGE_HEADER.unpack(raw.ljust(_MESSAGE_HEADER.size, b"\0")))

    def _read(self, address: int, length: int) -> bytes:
        try:
            return self._proc.read_memory(self._thread, address, length) if address else b""
        except PermissionError:
            raise
        except OSError:
            return b""  # A bad pointer is for the kernel to refuse.


def _is_socket(descriptor: int) -> bool:
    return stat.S_ISSOCK(os.fstat(descriptor).st_mode)
