"""A mock's life: its sockets on 127.0.0.1, and the tasks that serve them."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from faultbox.model.addresses import LOCAL_HOSTS
from faultbox.model.errors import InjectionError, LaunchError
from faultbox.model.mocks import Mock
from faultbox.model.services import Interface, Service
from faultbox.protocols.endpoint import Endpoint
from faultbox.proxy.doorway import NewSocket
from faultbox.targets import ports
from faultbox.targets.base import Surroundings, Target
from faultbox.targets.mock.desk import Converse, Desk
from faultbox.targets.mock.http import HttpServer
from faultbox.targets.mock.plain import TcpServer, serve_datagrams

_HOST = "127.0.0.1"


def _redis_server(desk: Desk) -> Converse:
    from faultbox.targets.mock.redis import RedisServer

    return RedisServer(desk)


_STREAM_SERVERS: dict[str, Callable[[Desk], Converse]] = {
    "http": HttpServer,
    "tcp": TcpServer,
    "redis": _redis_server,
}


class MockTarget(Target):
    lives_in_faultbox = True

    def __init__(self, service: Service, surroundings: Surroundings) -> None:
        super().__init__(service, surroundings)
        self._sockets = contextlib.ExitStack()
        self._listeners: list[asyncio.Server] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._desks: dict[Interface, Desk] = {}
        self._inodes: set[int] = set()
        self._stopping = False

    def prepare(self) -> None:
        for interface, listener in ports.listening(self.service.interfaces):
            ports.refuse_if_in_the_way(interface, listener)

    def announce(self) -> None:
        for interface in self.service.interfaces:
            self.surroundings.addresses.add(interface, LOCAL_HOSTS)

    def start(self) -> None:
        mock = self.service.source
        assert isinstance(mock, Mock) and self.post
        self.emit("service_started", {}, after=self.service.depends_on)
        for interface in self.service.interfaces:
            desk = Desk(mock, interface, self.surroundings.events, self.post)
            self._desks[interface] = desk
            sock = self._bind(interface)
            self._inodes.add(os.fstat(sock.fileno()).st_ino)
            if interface.protocol == "udp":
                self.surroundings.loop.call_soon_threadsafe(
                    self._spawn, serve_datagrams(desk, sock)
                )
            else:
                self._run(self._listen(_STREAM_SERVERS[interface.protocol](desk), sock))

    def confirm_ready(self) -> None:
        """The sockets are our own."""

    def stop(self) -> None:
        with self._sockets:
            self._run(self._close())
        self.post = None

    def endpoint(self, host: str, port: int) -> Endpoint:
        return super().endpoint(_HOST, port)

    def also_receive_at(self, interface: Interface, host: str, new_socket: NewSocket) -> None:
        """On the loop's thread: takes datagrams in a caller's own network. Raises OSError."""
        if self._stopping:
            return
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        sock = self._sockets.enter_context(new_socket(family, socket.SOCK_DGRAM))
        sock.setblocking(False)
        sock.bind((host, interface.port))
        self._inodes.add(os.fstat(sock.fileno()).st_ino)
        self._spawn(serve_datagrams(self._desks[interface], sock))

    def owns(self, inode: int) -> bool:
        return inode in self._inodes

    def _bind(self, interface: Interface) -> socket.socket:
        kind = socket.SOCK_DGRAM if interface.protocol == "udp" else socket.SOCK_STREAM
        try:
            sock = self._sockets.enter_context(socket.socket(socket.AF_INET, kind))
            sock.setblocking(False)
            # For TCP it allows a new start at once; for UDP it would allow sharing the port.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, kind == socket.SOCK_STREAM)
            sock.bind((_HOST, interface.port))
        except OSError as error:
            self.prepare()
            raise LaunchError(
                f"the mock {interface} cannot listen on port {interface.port}: {error.strerror}",
                "Give the interface another port; one below 1024 needs root.",
            ) from error
        return sock

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self.surroundings.loop).result()

    async def _listen(self, converse: Converse, sock: socket.socket) -> None:
        accept = partial(self._accept, converse)
        self._listeners.append(await asyncio.start_server(accept, sock=sock, backlog=1024))

    def _accept(
        self, converse: Converse, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        async def serve() -> None:
            # A caller may leave at any moment.
            with contextlib.suppress(OSError, asyncio.IncompleteReadError):
                await converse(reader, writer)
                writer.close()
                await writer.wait_closed()

        if self._stopping:
            writer.transport.abort()
        else:
            self._spawn(serve()).add_done_callback(lambda _: writer.transport.abort())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            message = f'the mock "{self.service.name}" could not answer: {error}'
            self.surroundings.on_error(InjectionError(message, location=self.service.location))

    async def _close(self) -> None:
        self._stopping = True
        for listener in self._listeners:
            listener.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
