"""How a container is reached, and how it reaches the other services."""

import re

from msgspec.structs import replace

from faultbox.model.addresses import LOCAL_HOSTS, transport_of
from faultbox.model.errors import LaunchError
from faultbox.model.mocks import Mock
from faultbox.model.services import Interface, Service
from faultbox.model.sources import Container, Program
from faultbox.model.suite import Suite
from faultbox.targets import ports
from faultbox.targets.docker.host import Host

LOCAL_NAMES = ("localhost", *LOCAL_HOSTS)


class Reach:
    def __init__(self, service: Service, suite: Suite, host: Host) -> None:
        assert isinstance(service.source, Container)
        self._service = service
        self._ports = service.source.ports
        self._peers = suite.services
        self._host = host

    @property
    def published(self) -> list[Interface]:
        """What gets a port on the host's loopback."""
        service = self._service
        has_programs = any(isinstance(peer.source, Program) for peer in self._peers.values())
        wanted = not self._host.own_container or (has_programs and self._host.shares_our_network)
        declared = {each.port for each in service.interfaces}
        return [each for each in service.interfaces if wanted or each.port in self._ports] + [
            Interface(service.name, "ports", "tcp", inside, published=outside)
            for inside, outside in self._ports.items()
            if inside not in declared
        ]

    @property
    def port_bindings(self) -> dict[str, tuple[str, int]]:
        return {
            f"{each.port}/{transport_of(each)}": ("127.0.0.1", each.outer_port)
            for each in self.published
        }

    @property
    def on_host(self) -> list[Interface]:
        """The other services' interfaces that are found at the network's gateway."""
        return [each for peer in self._peers.values() for each in self._at_gateway(peer)]

    @property
    def on_loopback(self) -> list[str]:
        """The mocks that take datagrams, which they do on the container's own loopback."""
        return [
            peer.name
            for peer in self._peers.values()
            if isinstance(peer.source, Mock) and "udp" in map(transport_of, peer.interfaces)
        ]

    def _at_gateway(self, peer: Service) -> list[Interface]:
        if isinstance(peer.source, Mock):
            # The proxy leads to a mock from any network.
            return list(peer.interfaces)
        return _local_interfaces(peer) if self._host.shares_our_network else []

    @property
    def seen_from_inside(self) -> list[Interface]:
        """Every interface that the container can reach, with the address to use."""
        on_host = self.on_host
        seen = []
        for peer in self._peers.values():
            for each in peer.interfaces:
                if isinstance(peer.source, Container) or each in on_host:
                    seen.append(replace(each, host=peer.name, published=None))
                elif each.host not in LOCAL_NAMES:
                    seen.append(each)
        return seen

    def inside_port(self, port: int) -> int:
        """A healthcheck may name a port by its number on the host."""
        if any(port == each.port for each in self._service.interfaces):
            return port
        return next((inside for inside, outside in self._ports.items() if outside == port), port)

    def check(self) -> None:
        self._refuse_host_loopback()
        for name in self.on_loopback:
            if name in self._service.depends_on and not self._service.seccomp:
                raise LaunchError(
                    f'the container "{self._service.name}" cannot reach the UDP interface of the '
                    f'mock "{name}"',
                    "Remove its seccomp=False.",
                )
        if self._host.shares_our_network:
            outer = [replace(each, port=each.outer_port) for each in self.published]
            for interface, listener in ports.listening(outer):
                try:
                    ports.refuse_if_in_the_way(interface, listener)
                except LaunchError as error:
                    error.suggestion += " ports={inside: host} changes only the host's."
                    raise
            return
        service = self._service
        for peer in self._peers.values():
            needs_us = isinstance(peer.source, Program) and service.name in peer.depends_on
            is_needed = peer.name in service.depends_on and _local_interfaces(peer)
            if (needs_us and service.interfaces) or is_needed:
                raise LaunchError(
                    f'"{peer.name}" and the container "{service.name}" cannot reach each other, '
                    "because Faultbox runs in a container with a network of its own",
                    "Start Faultbox's container with --network host.",
                )

    def _refuse_host_loopback(self) -> None:
        service = self._service
        settings = "\n".join((*service.args, *service.env.values()))
        own_ports = {*self._ports, *(each.port for each in service.interfaces)}
        for each in (each for peer in self._peers.values() for each in _local_interfaces(peer)):
            written = rf"(?<![\w.-]){re.escape(each.address)}(?!\d)"
            if each.port not in own_ports and re.search(written, settings):
                by_name = f'"{each.service}:{each.port}" if that service listens on 0.0.0.0'
                raise LaunchError(
                    f'the container "{service.name}" is given {each.address} for {each}, but '
                    "inside a container that address is the container's own",
                    f"Give it {each}.proxy_addr, or {by_name}."
                    if each.proxy_port
                    else f"Give it {by_name}.",
                )


def _local_interfaces(service: Service) -> list[Interface]:
    if isinstance(service.source, Container | Mock):
        return []
    return [each for each in service.interfaces if each.host in LOCAL_NAMES]
