"""Where a step or a probe connects."""

import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    # The service's environment, which holds its credentials.
    env: Mapping[str, str] = field(repr=False)
    # Makes every socket, from a family and a type, and so decides its network namespace.
    new_socket: Callable[[int, int], socket.socket] = socket.socket
