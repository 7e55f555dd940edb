"""Real listeners behind `.proxy_addr`, for a service whose connect() we cannot take over."""

import asyncio
import contextlib
import re
import socket
from functools import partial
from typing import TYPE_CHECKING

from faultbox.linux.shim_link import ShimLink
from faultbox.linux.socket_table import sockets_of
from faultbox.model.addresses import Address
from faultbox.model.errors import LaunchError
from faultbox.model.services import PROXY_HOST, Interface, Service
from faultbox.protocols.connection import ExchangeError
from faultbox.proxy.doorway import Listener, turn_away
from faultbox.proxy.rules import Route
from faultbox.targets.redirect import dial

if TYPE_CHECKING:
    from faultbox.targets.base import Surroundings


def given_to(service: Service, interface: Interface) -> bool:
    """Whether the service's settings hold the interface's proxy address."""
    settings = (*service.args, *service.env.values())
    port = re.compile(rf"(?<!\d){interface.proxy_port}(?!\d)")
    return bool(interface.proxy_port) and any(map(port.search, settings))


class ProxyAddresses:
    def __init__(self, service: Service, link: ShimLink, surroundings: "Surroundings") -> None:
        self._service = service
        self._link = link
        self._around = surroundings
        self._listeners: list[Listener] = []
        self._tasks: set[asyncio.Task[None]] = set()
        # A check is Python's own work, so many at once would starve the loop.
        self._checks = asyncio.Semaphore(2)

    def open(self) -> None:
        asyncio.run_coroutine_threadsafe(self._open(), self._around.loop).result()

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._close(), self._around.loop).result()

    async def _open(self) -> None:
        for peer in self._around.suite.services.values():
            for interface in filter(partial(given_to, self._service), peer.interfaces):
                admit, port = partial(self._admit, interface), interface.proxy_port
                try:
                    self._listeners.append(Listener(self._link.new_socket, PROXY_HOST, port, admit))
                except OSError as error:
                    raise LaunchError(
                        f"cannot listen at the proxy address of {interface}: {error.strerror}",
                        "Only one program with seccomp=False can use it at a time on a machine.",
                    ) from error

    async def _close(self) -> None:
        while self._listeners:
            self._listeners.pop().close()

    def _admit(self, interface: Interface, client: socket.socket) -> None:
        task = asyncio.create_task(self._relay(Route(self._service.name, interface), client))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _relay(self, route: Route, client: socket.socket) -> None:
        switchboard = self._around.switchboard
        assert switchboard
        with contextlib.suppress(OSError, ExchangeError):
            port = client.getpeername()[1]
            async with self._checks:
                is_ours = await asyncio.to_thread(self._is_ours, port)
            if is_ours and not switchboard.refuses(route):
                aimed_at = Address("tcp", PROXY_HOST, route.interface.proxy_port)
                server = await dial(self._around, route, aimed_at, self._link.new_socket)
                await switchboard.relay(route, client, server)
                return
        turn_away(client)

    def _is_ours(self, port: int) -> bool:
        """Any process of the machine can reach a loopback listener."""
        proc, shim_pid, _ = self._link.hello.result()
        inodes = {s.inode for s in sockets_of(proc, shim_pid, "tcp") if s.local.port == port}
        return any(inodes.intersection(proc.socket_inodes(p)) for p in proc.descendants(shim_pid))
