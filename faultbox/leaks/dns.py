"""Name look-ups, other than those of the spec's own services."""

import contextlib
import re
from pathlib import Path

from faultbox.leaks.detector import Finding, Scope
from faultbox.leaks.network import DNS_PORTS, undeclared_traffic
from faultbox.linux.files import real_path
from faultbox.model.observations import Observation

_HEADER_BYTES = 12
_LABEL = re.compile(rb"[\w*-]+")
_SEARCH = re.compile(r"^(?:search|domain)[ \t]+(.*)", re.MULTILINE)


def detect(observation: Observation, scope: Scope) -> Finding | None:
    traffic = undeclared_traffic(observation, scope)
    if not traffic or traffic.destination.port not in DNS_PORTS:
        return None
    server = f"{traffic.destination.transport} {traffic.destination}"
    if not (name := _question(traffic.payload)):
        return Finding(server)
    return None if _names_a_service(name, scope) else Finding(f"{name} at {server}")


def _question(payload: bytes) -> str:
    """Only the name is read, since the payload is cut short."""
    labels, rest = [], payload[_HEADER_BYTES:]
    while rest and rest[0]:
        label, rest = rest[1 : 1 + rest[0]], rest[1 + rest[0] :]
        if not _LABEL.fullmatch(label):
            return ""
        labels.append(label.decode().lower())
    return ".".join(labels) if rest else ""


def _names_a_service(name: str, scope: Scope) -> bool:
    # Only the resolver's own suffixes count: api.example.com is not the service "api".
    suffixes = [""]
    root = scope.territory.root
    with contextlib.suppress(OSError):
        settings = Path(root + real_path(root, "/etc/resolv.conf")).read_text(errors="replace")
        suffixes += [
            f".{each.strip('.')}" for row in _SEARCH.findall(settings) for each in row.split()
        ]
    return any(name == (own + suffix).lower() for own in scope.service_names for suffix in suffixes)
