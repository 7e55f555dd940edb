"""One socket of a relay, and the bytes that arrive on it."""

import asyncio
import contextlib
import fcntl
import socket
import struct
from collections import deque
from collections.abc import Callable

_TICK = 0.01
_MOST_UNREAD = 16 << 20
_SIOCOUTQNSD = 0x894B
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Side(asyncio.Protocol):
    """What arrives goes to `deliver`, in order, unless something is holding it up."""

    transport: asyncio.Transport
    peer: "Side"
    deliver: Callable[[bytes], None]

    def __init__(
        self,
        on_traffic: Callable[["Side"], None],
        on_end: Callable[["Side"], None],
        on_loss: Callable[["Side"], None],
    ) -> None:
        self._on_traffic = on_traffic
        self._on_end = on_end
        self._on_loss = on_loss
        # Why nothing is delivered for now.
        self._holds = {"unconnected"}
        # Data, then None for an orderly end.
        self._held: deque[bytes | None] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._pumping = False
        self.bytes_per_second = 0
        self.has_ended = False
        self.is_shut = False
        self._loss_is_pending = False

    @property
    def is_backed_up(self) -> bool:
        return bool(self._held) or self._loss_is_pending

    @property
    def is_sending(self) -> bool:
        """Whether something that was written has yet to leave."""
        if not hasattr(self, "transport") or self.transport.is_closing():
            return False
        descriptor = self.transport.get_extra_info("socket").fileno()
        unsent = fcntl.ioctl(descriptor, _SIOCOUTQNSD, bytes(4))
        return bool(self.transport.get_write_buffer_size() or any(unsent))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        self._on_traffic(self)
        if self._holds or self._held or self.bytes_per_second:
            self._held.append(data)
            self.transport.pause_reading()
            self._pump()
        else:
            self.deliver(data)

    def eof_received(self) -> bool:
        self._on_traffic(self)
        self._held.append(None)
        self._pump()
        return True

    def connection_lost(self, error: Exception | None) -> None:
        if "closed" not in self._holds:
            # A reset must no more cross a partition than data may.
            self._on_traffic(self)
        self._loss_is_pending = True
        # Nothing will drain here any more, so the other side must not wait for that.
        self.peer.hold("full", False)
        self.hold("unread", False)

    def pause_writing(self) -> None:
        self.peer.hold("full", True)

    def resume_writing(self) -> None:
        self.peer.hold("full", False)
        self.hold("unread", False)

    def write(self, data: bytes) -> None:
        if not self.is_shut and not self.transport.is_closing():
            self.transport.write(data)
            # Injected replies come from what this side sends, so only holding it up stops them.
            if "full" in self.peer._holds and self.transport.get_write_buffer_size() > _MOST_UNREAD:
                self._holds.add("unread")

    def shut(self) -> None:
        """Ends what we send, and goes on reading."""
        self.is_shut = True
        if not self.transport.is_closing():
            self.transport.write_eof()

    def hold(self, reason: str, held: bool) -> None:
        if held:
            self._holds.add(reason)
        else:
            self._holds.discard(reason)
            self._pump()

    def close(self, reset: bool) -> None:
        """An orderly close sends what is still buffered, and a reset discards it."""
        self._holds.add("closed")
        self._held.clear()
        if self._timer:
            self._timer.cancel()
        if not hasattr(self, "transport") or self.transport.is_closing():
            return
        if reset:
            reset_on_close(self.transport.get_extra_info("socket"))
            self.transport.abort()
        else:
            self.transport.close()

    def _pump(self) -> None:
        if self._pumping:
            return
        self._pumping = True
        try:
            while self._held and not self._holds and not self._timer:
                self._pass_on(self._held.popleft())
        finally:
            self._pumping = False
        if self._held or self._holds:
            return
        if self._loss_is_pending:
            self._loss_is_pending = False
            self._on_loss(self)
        elif not self.has_ended and not self.transport.is_closing():
            self.transport.resume_reading()

    def _pass_on(self, data: bytes | None) -> None:
        if data is None:
            self.has_ended = True
            self._on_end(self)
        elif rate := self.bytes_per_second:
            size = max(1, int(rate * _TICK))
            if len(data) > size:
                self._held.appendleft(data[size:])
            seconds = min(size, len(data)) / rate
            self._held.appendleft(data[:size])
            self._timer = asyncio.get_running_loop().call_later(seconds, self._pass_slice)
        else:
            self.deliver(data)

    def _pass_slice(self) -> None:
        self._timer = None
        if not self._holds and self._held and (data := self._held.popleft()):
            self.deliver(data)
        self._pump()


def reset_on_close(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
