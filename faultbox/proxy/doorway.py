"""A loopback listener in a caller's network namespace, for only the sockets that we send."""

import asyncio
import errno
import socket
from collections.abc import Callable

from faultbox.proxy.side import reset_on_close

NewSocket = Callable[[int, int], socket.socket]
_ARRIVAL_TIMEOUT = 5.0


class Listener:
    """Hands each connection to `admit`, which owns it from then on."""

    def __init__(
        self, new_socket: NewSocket, host: str, port: int, admit: Callable[[socket.socket], None]
    ) -> None:
        self._admit = admit
        self._socket = new_socket(
            socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM
        )
        try:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, port != 0)
            self._socket.bind((host, port))
            self._socket.listen(socket.SOMAXCONN)
        except OSError:
            self._socket.close()
            raise
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        asyncio.get_running_loop().add_reader(self._socket.fileno(), self._accept)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket.fileno())
        self._socket.close()

    def _accept(self) -> None:
        try:
            connection, _ = self._socket.accept()
        except OSError as error:
            if error.errno == errno.EINVAL:  # The watchdog has shut it.
                asyncio.get_running_loop().remove_reader(self._socket.fileno())
            return
        connection.setblocking(False)
        self._admit(connection)


class Doorway:
    def __init__(self, new_socket: NewSocket) -> None:
        self._new_socket = new_socket
        self._listeners: dict[str, Listener] = {}
        self._expected: dict[tuple[str, int], asyncio.Future[socket.socket]] = {}

    async def lead_in(self, caller: socket.socket, over_ipv6: bool) -> tuple[int, socket.socket]:
        """Connects a socket to us. Returns that call's errno, and our end. Raises OSError."""
        host = "::1" if over_ipv6 else "127.0.0.1"
        if host not in self._listeners:
            self._listeners[host] = Listener(self._new_socket, host, 0, self._admit)
        mapped = caller.family == socket.AF_INET6 and not over_ipv6
        result = caller.connect_ex(
            (f"::ffff:{host}" if mapped else host, self._listeners[host].port)
        )
        if result not in (0, errno.EINPROGRESS):
            raise OSError(result, "the proxy cannot be reached")
        own = _end(caller.getsockname())
        arrival = self._expected[own] = asyncio.get_running_loop().create_future()
        try:
            return result, await asyncio.wait_for(arrival, _ARRIVAL_TIMEOUT)
        finally:
            del self._expected[own]

    def close(self) -> None:
        while self._listeners:
            self._listeners.popitem()[1].close()

    def _admit(self, connection: socket.socket) -> None:
        try:
            self._expected[_end(connection.getpeername())].set_result(connection)
        except (KeyError, OSError, asyncio.InvalidStateError):
            turn_away(connection)


def turn_away(connection: socket.socket) -> None:
    reset_on_close(connection)
    connection.close()


def _end(name: tuple[str, int]) -> tuple[str, int]:
    return name[0].removeprefix("::ffff:"), name[1]
