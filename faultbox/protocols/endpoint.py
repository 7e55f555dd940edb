"""Where a step or a probe connects."""

import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol


class EndpointProxy(Protocol):
    async def interpose(self, server: socket.socket) -> socket.socket:
        """Takes a connected socket, and returns one that reaches it through the proxy."""

    def send_datagram(self, sender: socket.socket, payload: bytes) -> None: ...


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    # The service's environment, which holds its credentials.
    env: Mapping[str, str] = field(repr=False)
    # Makes every socket, from a family and a type, and so decides its network namespace.
    new_socket: Callable[[int, int], socket.socket] = socket.socket
    proxy: EndpointProxy | None = None
