"""Leads a service's traffic to declared interfaces through the proxy, whatever its settings say."""

import asyncio
import contextlib
import errno
import os
import socket
import struct
from collections.abc import Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any

from faultbox.linux.carrier import Carrier, Question
from faultbox.linux.procfs import GONE
from faultbox.linux.seccomp import Condition
from faultbox.linux.socket_table import sockets_of
from faultbox.linux.transfers import SENDS, Transfer
from faultbox.model.addresses import Address, transport_of
from faultbox.model.calls import TableEntry
from faultbox.model.errors import FaultboxError, InjectionError
from faultbox.model.services import Interface
from faultbox.protocols.connection import ExchangeError, connected_socket
from faultbox.protocols.endpoint import Endpoint
from faultbox.proxy.doorway import Doorway, NewSocket, turn_away
from faultbox.proxy.rules import Route
from faultbox.proxy.switchboard import send_datagram

if TYPE_CHECKING:
    from faultbox.targets.base import Surroundings

_LARGEST_DATAGRAM = 65535
_TCP_CLOSED = 7
_MESSAGE_LENGTH_AT = 56
# The caller's connect() waits this long for the real one, so that it can fail as that did.
_CONNECT_PATIENCE = 0.25

# An errno and a value for the call, or None to let it go ahead.
_Answer = tuple[int, int] | None


class Redirector:
    """A `Tap` that also takes calls over. The caller's own socket is connected to a doorway."""

    def __init__(
        self, caller: str, carrier: Carrier, new_socket: NewSocket, surroundings: "Surroundings"
    ) -> None:
        assert surroundings.switchboard
        self._caller = caller
        self._carrier = carrier
        self._new_socket = new_socket
        self._around = surroundings
        self._switchboard = surroundings.switchboard
        self._doorway = Doorway(new_socket)
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False
        self._mocks_in_reach: set[Address] = set()
        services = surroundings.suite.services.values()
        udp = any(transport_of(each) == "udp" for peer in services for each in peer.interfaces)
        self.entries = tuple(
            TableEntry(name, 0, b"socket:*", False, None, True, name != "connect", watches=True)
            for name in ("connect", *(SENDS if udp else ()))
        )
        self.conditions = frozenset(Condition(entry.syscall) for entry in self.entries)

    def before(self, question: Question) -> bool:
        return False

    def claim(self, question: Question) -> Callable[[], None] | None:
        """What to do in place of letting the call proceed, if it is one of ours."""
        call = question.call
        interface = self._around.addresses.interface_at(call.peer)
        if question.descriptor is None or not call.peer or not interface:
            return None
        if call.syscall not in (("connect",) if call.peer.transport == "tcp" else SENDS):
            return None
        route, own = (
            Route(self._caller, interface),
            socket.socket(fileno=os.dup(question.descriptor)),
        )
        if call.peer.transport == "tcp":
            work = partial(self._connect, question.id, route, own, call.peer)
        else:
            work = partial(self._send, question, route, own, call.peer)

        def take_over() -> None:
            if self._closed:
                own.close()
                self._reply(question.id, None)
            else:
                self._spawn(work)

        def begin() -> None:
            self._around.loop.call_soon_threadsafe(take_over)

        return begin

    def close(self) -> None:
        async def close() -> None:
            self._closed = True
            if self._tasks:
                # A service that runs on must have an answer to each call that we took over.
                await asyncio.wait(self._tasks, timeout=2 * _CONNECT_PATIENCE)
            self._doorway.close()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(close(), self._around.loop).result()

    def _spawn(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        task = asyncio.create_task(work())
        self._tasks.add(task)
        task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, FaultboxError):
            self._around.on_error(error)
        elif error:
            message = f'the traffic of "{self._caller}" could not be proxied: {error}'
            self._around.on_error(InjectionError(message, "Check the limit on open files."))

    async def _connect(
        self, question_id: int, route: Route, own: socket.socket, peer: Address
    ) -> None:
        async with contextlib.AsyncExitStack() as unless_relayed:
            result: int | None = errno.ECONNREFUSED
            try:
                if own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] != _TCP_CLOSED:
                    result = None  # A second call, to learn how the first one went.
                    return
                if self._switchboard.refuses(route):
                    return
                dialling = asyncio.create_task(dial(self._around, route, peer, self._new_socket))
                unless_relayed.callback(_abandon, dialling)
                await asyncio.wait([dialling], timeout=_CONNECT_PATIENCE)
                if dialling.done() and (refusal := dialling.exception()):
                    result = getattr(refusal, "errno", None) or errno.ECONNREFUSED
                    return
                result, client = await self._doorway.lead_in(own, over_ipv6=":" in peer.host)
                unless_relayed.callback(turn_away, client)
            finally:
                own.close()
                self._reply(question_id, None if result is None else (result, 0))
            with contextlib.suppress(OSError, ExchangeError):
                server = await dialling
                unless_relayed.pop_all()
                await self._switchboard.relay(route, client, server)

    async def _send(
        self, question: Question, route: Route, own: socket.socket, peer: Address
    ) -> None:
        call = question.call
        answer: _Answer = None
        transfer = Transfer(self._carrier.proc, question)
        try:
            payload, destination = transfer.data(_LARGEST_DATAGRAM), (peer.host, peer.port)
            self._bring_mock_in_reach(route.interface, peer, call.thread)
            may_go = self._switchboard.pass_datagram(
                route, own, payload, destination, self._new_socket
            )
            if call.syscall == "sendmmsg":
                # One message a call, which callers must expect, so that each meets the rules.
                if may_go:
                    send_datagram(own, payload, destination)
                address = question.args[1] + _MESSAGE_LENGTH_AT
                self._carrier.proc.write_memory(
                    call.thread, address, struct.pack("=I", len(payload))
                )
                answer = (0, 1)
            elif not may_go:
                answer = (0, len(payload))
        except GONE:
            pass  # The caller is gone.
        finally:
            own.close()
            self._reply(question.id, answer)

    def _bring_mock_in_reach(self, interface: Interface, peer: Address, thread: int) -> None:
        callee = self._around.peers[interface.service]
        if not callee.lives_in_faultbox or not callee.is_started or peer in self._mocks_in_reach:
            return
        from faultbox.targets.mock.target import MockTarget

        assert isinstance(callee, MockTarget)
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(peer.host, peer.host)
        try:
            callee.also_receive_at(interface, host, self._new_socket)
        except OSError as error:
            # In our own network, the mock itself holds the address.
            found = sockets_of(self._carrier.proc, thread, "udp")
            holders = (
                each.inode for each in found if each.local == Address("udp", host, peer.port)
            )
            if not any(map(callee.owns, holders)):
                raise InjectionError(
                    f'the datagrams of "{self._caller}" to {peer} cannot reach the mock '
                    f"{interface}: {error.strerror}",
                    "Send them to 127.0.0.1, on a port that is free in the caller's network.",
                ) from error
        self._mocks_in_reach.add(peer)

    def _reply(self, question_id: int, answer: _Answer) -> None:
        if answer is None:
            self._carrier.proceed(question_id)
        else:
            self._carrier.answer(question_id, *answer)


async def dial(
    around: "Surroundings", route: Route, peer: Address, new_socket: NewSocket
) -> socket.socket:
    """From where the caller is and to where it aimed, unless that address exists only for us."""
    interface: Interface = route.interface
    callee = around.peers[interface.service]
    if peer.port != interface.proxy_port and not callee.lives_in_faultbox:
        return await connected_socket(Endpoint(peer.host, peer.port, {}, new_socket))
    if not callee.is_started:
        raise ConnectionRefusedError(errno.ECONNREFUSED, "it has not started")
    return await connected_socket(callee.endpoint(interface.host, interface.port))


def _abandon(dialling: asyncio.Task[socket.socket]) -> None:
    if not dialling.cancel() and not dialling.cancelled() and not dialling.exception():
        dialling.result().close()
