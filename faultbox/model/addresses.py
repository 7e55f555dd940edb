"""Which declared interface a network address belongs to."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from faultbox.model.services import Interface

Transport = Literal["tcp", "udp"]
WILDCARDS = ("0.0.0.0", "::")
# Connecting to a wildcard address reaches loopback.
LOCAL_HOSTS = ("127.0.0.1", "::1", *WILDCARDS)


class Address(NamedTuple):
    transport: Transport
    # An IP address in its shortest form; IPv4 is never written as IPv6.
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def transport_of(interface: Interface) -> Transport:
    return "udp" if interface.protocol == "udp" else "tcp"


class AddressBook:
    """Host and port must both match: the same port on another host is something else."""

    def __init__(self) -> None:
        self._interfaces: dict[Address, Interface] = {}

    def add(self, interface: Interface, hosts: Iterable[str], port: int | None = None) -> None:
        for host in hosts:
            address = Address(transport_of(interface), host, port or interface.port)
            self._interfaces[address] = interface

    def interface_at(self, address: Address | None) -> Interface | None:
        return self._interfaces.get(address) if address else None
