"""TCP and UDP to addresses that the spec does not declare."""

from faultbox.leaks.detector import Finding, Scope
from faultbox.model.addresses import transport_of
from faultbox.model.observations import Observation, Traffic

DNS_PORTS = (53, 853)


def detect(observation: Observation, scope: Scope) -> Finding | None:
    traffic = undeclared_traffic(observation, scope)
    if not traffic or traffic.destination.port in DNS_PORTS:
        return None
    return Finding(f"{traffic.destination.transport} {traffic.destination}")


def undeclared_traffic(observation: Observation, scope: Scope) -> Traffic | None:
    traffic = observation.activity
    if not isinstance(traffic, Traffic) or scope.addresses.interface_at(traffic.destination):
        return None
    # A datagram from the service's own interface is an answer to whoever called it.
    own_ports = [each.port for each in scope.service.interfaces if transport_of(each) == "udp"]
    return traffic if traffic.destination.port and traffic.source_port not in own_ports else None
