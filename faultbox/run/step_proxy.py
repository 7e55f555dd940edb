"""Leads a test's own steps through the proxy."""

import socket

from faultbox.proxy.doorway import Doorway, NewSocket
from faultbox.proxy.rules import Route
from faultbox.proxy.switchboard import Switchboard


class StepProxy:
    """An `EndpointProxy`."""

    def __init__(self, switchboard: Switchboard, route: Route, new_socket: NewSocket) -> None:
        self._switchboard = switchboard
        self._route = route
        self._new_socket = new_socket

    async def interpose(self, server: socket.socket) -> socket.socket:
        doorway, own = Doorway(socket.socket), socket.socket()
        try:
            own.setblocking(False)
            _, client = await doorway.lead_in(own, over_ipv6=False)
            await self._switchboard.relay(self._route, client, server)
        except BaseException:
            own.close()
            server.close()
            raise
        finally:
            doorway.close()
        return own

    def send_datagram(self, sender: socket.socket, payload: bytes) -> None:
        route, peer = self._route, sender.getpeername()[:2]
        if self._switchboard.pass_datagram(route, sender, payload, peer, self._new_socket):
            sender.send(payload)
