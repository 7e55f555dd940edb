"""Captures one output stream of a service, in bounded memory and disk."""

import array
import asyncio
import fcntl
import os
import termios
import threading
from collections.abc import Callable
from pathlib import Path

HEAD_BYTES = 1 << 20
TAIL_BYTES = 1 << 20
LINE_BYTES = 1 << 16
_READ_BYTES = 1 << 18


class Output:
    """Keeps the stream's start and end, and hands every line to `on_line`."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, on_line: Callable[[str], None] | None = None
    ) -> None:
        self._loop = loop
        self._on_line = on_line
        self._lock = threading.Lock()
        self._head = bytearray()
        self._tail = bytearray()
        self._total = 0
        self._partial_line = b""
        self._pipe: int | None = None

    def open_pipe(self) -> int:
        """The end for the service to write to. The caller closes its copy."""
        self._pipe, writing = os.pipe()
        # A service that runs as another user may reopen it as /dev/stdout.
        os.fchmod(writing, 0o666)
        os.set_blocking(self._pipe, False)
        self._loop.call_soon_threadsafe(self._loop.add_reader, self._pipe, self._readable)
        return writing

    def drain(self) -> None:
        """Takes in all that the service has written so far."""
        with self._lock:
            if self._pipe is not None:
                waiting = array.array("i", [0])
                fcntl.ioctl(self._pipe, termios.FIONREAD, waiting)
                if waiting[0]:
                    self._take(os.read(self._pipe, waiting[0]))

    def close(self) -> None:
        if self._pipe is not None:
            self.drain()
            asyncio.run_coroutine_threadsafe(self._close_pipe(self._pipe), self._loop).result()

    def last_lines(self, count: int) -> list[str]:
        self.drain()
        with self._lock:
            end = (self._head[-4096:] + self._tail[-4096:])[-4096:]
        return end.decode(errors="replace").splitlines()[-count:]

    def move_to(self, path: Path) -> None:
        """Writes what has been kept so far, and starts afresh."""
        with self._lock:
            head, tail, total = self._head, self._tail[-TAIL_BYTES - 1 :], self._total
            self._head, self._tail, self._total = bytearray(), bytearray(), 0
        if total == len(head) + len(tail):
            path.write_bytes(head + tail)
            return
        # At the ends of lines where possible, since half a secret could not be masked.
        head = head[: head.rfind(b"\n", -LINE_BYTES) + 1] or head + b"..."
        tail = tail[max(tail.find(b"\n", 0, LINE_BYTES), 0) + 1 :]
        cut = total - len(head) - len(tail)
        path.write_bytes(head + f"\n[faultbox: {cut} bytes left out here]\n".encode() + tail)

    async def _close_pipe(self, pipe: int) -> None:
        with self._lock:
            self._loop.remove_reader(pipe)
            os.close(pipe)
            self._pipe = None
            self._end_line()

    def _readable(self) -> None:
        with self._lock:
            if self._pipe is None:
                return
            try:
                data = os.read(self._pipe, _READ_BYTES)
            except BlockingIOError:
                return
            if data:
                self._take(data)
            else:
                self._loop.remove_reader(self._pipe)

    def _take(self, data: bytes) -> None:
        self._total += len(data)
        room = HEAD_BYTES - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        if len(self._tail) > 2 * TAIL_BYTES:
            del self._tail[: -TAIL_BYTES - 1]
        if self._on_line:
            *lines, rest = (self._partial_line + data).split(b"\n")
            self._partial_line = rest[:LINE_BYTES]
            for line in lines:
                self._on_line(_text(line))

    def _end_line(self) -> None:
        line, self._partial_line = self._partial_line, b""
        if line and self._on_line:
            self._on_line(_text(line))


def _text(line: bytes) -> str:
    return line[:LINE_BYTES].decode(errors="replace").removesuffix("\r")
