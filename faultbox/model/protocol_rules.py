"""Protocol rules and partitions: which messages, and what happens to them."""

from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from faultbox.model.errors import Location
from faultbox.model.rules import Delay, describe_options
from faultbox.model.services import Interface


class Error(msgspec.Struct, frozen=True):
    """The protocol's own error. What is not given takes the protocol's default."""

    status: int | None = None
    message: str = ""
    # A SQLSTATE.
    code: str = ""
    kind = "error"

    def __str__(self) -> str:
        return f"error({self.code or self.status or self.message.partition(' ')[0]})"


@dataclass(frozen=True)
class Response:
    """A made-up answer."""

    status: int | None = None
    body: str | None = None
    headers: tuple[tuple[str, str], ...] = ()
    # JSON-like data.
    value: Any = field(default=None, hash=False)
    kind = "response"

    def __str__(self) -> str:
        return f"response({self.status or ''})"


class Drop(msgspec.Struct, frozen=True):
    """Resets the connection, or loses the datagram."""

    kind = "drop"

    def __str__(self) -> str:
        return "drop()"


class DropReply(msgspec.Struct, frozen=True):
    """Forwards the request, and resets the connection in place of its answer."""

    kind = "drop_reply"

    def __str__(self) -> str:
        return "drop_reply()"


class Blackhole(msgspec.Struct, frozen=True):
    """The connection stays open and carries nothing, until the rule is disarmed."""

    kind = "blackhole"

    def __str__(self) -> str:
        return "blackhole()"


class Throttle(msgspec.Struct, frozen=True):
    bytes_per_second: int
    kind = "throttle"

    def __str__(self) -> str:
        return f"throttle({self.bytes_per_second}B/s)"


ProtocolAction = Error | Response | Delay | Drop | DropReply | Blackhole | Throttle


class ProtocolRule(msgspec.Struct, frozen=True):
    action: ProtocolAction
    # A field of the request, and a glob that it must match.
    matchers: tuple[tuple[str, str], ...] = ()
    probability: float = 1.0
    nth: int | None = None
    after: int = 0
    label: str = ""
    location: Location | None = None

    def __str__(self) -> str:
        options = describe_options(dict(self.matchers), self.probability, self.nth, self.after)
        return f"{self.action}{options}"


class ProtocolFault(msgspec.Struct, frozen=True):
    """Rules on what one interface is sent."""

    interface: Interface
    rules: tuple[ProtocolRule, ...]
    # The one calling service to which they apply; None for all of them and the test's steps.
    source: str | None = None
    # Whether to end the connections that do not pass through the proxy.
    reconnect: bool = False


class Partition(msgspec.Struct, frozen=True):
    a: str
    b: str
    direction: Literal["both", "a_to_b", "b_to_a"] = "both"
    reconnect: bool = False
    location: Location | None = None

    def cuts(self, sender: str, receiver: str) -> bool:
        if (sender, receiver) == (self.a, self.b):
            return self.direction != "b_to_a"
        return (sender, receiver) == (self.b, self.a) and self.direction != "a_to_b"

    def __str__(self) -> str:
        return f"partition({self.a}, {self.b}, {self.direction})"
