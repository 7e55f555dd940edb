"""All of a run's proxied traffic. Only the event loop's thread uses it."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable, Container

from faultbox.model.protocol_rules import DropReply
from faultbox.model.rules import Delay
from faultbox.proxy.doorway import NewSocket
from faultbox.proxy.relay import Relay
from faultbox.proxy.rules import ArmedProtocolRule, Route, Rulebook

# How long a socket that swallows an answer stays open, so that the server sees no refusal.
_SWALLOWING = 1.0


class Switchboard:
    """Connections last as long as their services, which may be longer than a test."""

    book: Rulebook

    def __init__(self) -> None:
        self._relays: set[Relay] = set()
        self._delayed: dict[asyncio.TimerHandle, tuple[ArmedProtocolRule, Callable[[], None]]] = {}

    def use(self, book: Rulebook) -> None:
        """For a new test's rulebook, and after each change to the current one."""
        self.book = book
        for relay in list(self._relays):
            relay.rules_changed(book)
        for timer, (armed, _) in list(self._delayed.items()):
            if armed not in book.rules:
                self._send_delayed(timer)

    def refuses(self, route: Route) -> bool:
        """Whether a partition forbids a new connection."""
        if cut := self.book.cut(route.caller, route.interface.service):
            self.book.record_cut(route, cut, "refuse")
        return bool(cut)

    async def relay(self, route: Route, client: socket.socket, server: socket.socket) -> None:
        """Takes over two connected sockets."""
        relay = Relay(route, self.book, self._relays.discard)
        self._relays.add(relay)
        try:
            await relay.start(client, server)
        except BaseException:
            relay.abort()
            client.close()
            server.close()
            raise

    def drop_callers_except(self, lasting: Container[str]) -> None:
        for relay in list(self._relays):
            if relay.route.caller not in lasting:
                relay.abort()

    def pass_datagram(
        self,
        route: Route,
        sender: socket.socket,
        payload: bytes,
        destination: tuple[str, int],
        new_socket: NewSocket,
    ) -> bool:
        """Whether the sender may send it. Otherwise it is lost, or has been taken care of."""
        book = self.book
        if cut := book.cut(route.caller, route.interface.service):
            book.record_cut(route, cut, "drop")
            return False
        book.events.link(route.caller, route.interface.service)
        fired = book.decide(route, book.rules_on(route), {})
        loop = asyncio.get_running_loop()
        if fired and isinstance(delay := fired.rule.action, Delay):
            # Not sender.dup(), which would make the service's own socket a blocking one.
            copy = socket.socket(fileno=os.dup(sender.fileno()))

            def send() -> None:
                with copy:
                    send_datagram(copy, payload, destination)

            timer: asyncio.TimerHandle = loop.call_later(
                min(delay.nanoseconds / 1e9, 1e6) + 0.001, lambda: self._send_delayed(timer)
            )
            self._delayed[timer] = (fired, send)
            return False
        cut = None if fired else book.cut(route.interface.service, route.caller)
        if cut:
            book.record_cut(route, cut, "drop_reply")
        if cut or (fired and isinstance(fired.rule.action, DropReply)):
            # From another port, so that the answer comes to us.
            stand_in = new_socket(sender.family, socket.SOCK_DGRAM)
            send_datagram(stand_in, payload, destination)
            loop.call_later(_SWALLOWING, stand_in.close)
        return not (fired or cut)

    def _send_delayed(self, timer: asyncio.TimerHandle) -> None:
        timer.cancel()
        self._delayed.pop(timer)[1]()


def send_datagram(sender: socket.socket, payload: bytes, destination: tuple[str, int]) -> None:
    host, port = destination
    if sender.family == socket.AF_INET6 and ":" not in host:
        host = f"::ffff:{host}"
    with contextlib.suppress(OSError):
        sender.sendto(payload, socket.MSG_DONTWAIT, (host, port))
