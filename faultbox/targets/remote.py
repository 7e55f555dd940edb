"""A service that runs elsewhere. Faultbox can only talk to it."""

import ipaddress
import socket

from faultbox.model.errors import LaunchError
from faultbox.model.services import Service
from faultbox.model.sources import Remote
from faultbox.targets.base import Surroundings, Target


class RemoteTarget(Target):
    def __init__(self, service: Service, surroundings: Surroundings) -> None:
        super().__init__(service, surroundings)
        assert isinstance(service.source, Remote)
        self._host = service.source.host
        self._addresses: set[str] = set()

    def prepare(self) -> None:
        try:
            found = socket.getaddrinfo(self._host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise LaunchError(
                f'cannot resolve "{self._host}", the host of service "{self.service.name}": '
                f"{getattr(error, 'strerror', None) or 'it is not a valid name'}",
                "Check remote=, and that this machine is on that host's network.",
            ) from error
        self._addresses = {_shortest(str(address[0])) for *_, address in found}

    def announce(self) -> None:
        for interface in self.service.interfaces:
            self.surroundings.addresses.add(interface, self._addresses)

    def start(self) -> None:
        self.emit("service_started", {"remote": self._host}, after=self.service.depends_on)

    def confirm_ready(self) -> None:
        """Whatever answers at that address is the service."""

    def stop(self) -> None:
        """It is not ours to stop."""


def _shortest(text: str) -> str:
    address = ipaddress.ip_address(text.partition("%")[0])
    return str(getattr(address, "ipv4_mapped", None) or address)
