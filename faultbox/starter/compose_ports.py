"""The ports of a Compose service."""

import re

from faultbox.model.errors import UsageError
from faultbox.starter.compose_file import Section
from faultbox.starter.draft import Port
from faultbox.starter.guesses import port_number, protocol_of, usual_port

_LOCAL_PORT = re.compile(r"(?:localhost|127\.0\.0\.1|0\.0\.0\.0)[:/]([0-9]{2,5})")
_LONGEST_RANGE = 16


def ports_of(service: Section, dockerfile: str, notes: list[str]) -> list[Port]:
    """The best one to test comes first."""
    check = Section(f"{service.name}: healthcheck", service.get("healthcheck", dict) or {})
    probe = " ".join(check.words("test"))
    usual = usual_port(service.text("image"), *probe.split())
    probed = [port_number(text, check.name) for text in _LOCAL_PORT.findall(probe)]
    declared: dict[tuple[int, str], int | None] = {}
    for entry in service.entries("ports") + service.entries("expose"):
        inside, outside, transport = _parts(entry)
        targets, published = _range(inside, service.name), _range(outside, service.name)
        if not targets:
            raise UsageError(f"{service.name}: a port has no target", 'Write "HOST:CONTAINER".')
        if transport not in ("tcp", "udp") or len(targets) > _LONGEST_RANGE:
            notes.append(f"{service.name}: the ports {inside}/{transport} are left out")
            continue
        for index, target in enumerate(targets):
            host = published[index] if index < len(published) else None
            declared[target, transport] = declared.get((target, transport)) or host
    if not declared:
        exposed = re.findall(r"(?im)^\s*EXPOSE\s+([0-9]+)(?![0-9]|/udp)", dockerfile)
        guess = [*probed, *(port_number(text, service.name) for text in exposed), usual][0]
        if guess:
            declared[guess, "tcp"] = None
            notes.append(f"{service.name}: port {guess} is a guess")

    def protocol(number: int, transport: str) -> str:
        if transport == "udp":
            return "udp"
        if len(declared) == 1 and (known := protocol_of(usual)) in ("redis", "postgres"):
            return known
        return protocol_of(number) or ("http" if number in probed and "http:" in probe else "tcp")

    ports = [Port(key[0], protocol(*key), host) for key, host in declared.items()]
    return sorted(ports, key=lambda port: {"tcp": 1, "udp": 2}.get(port.protocol, 0))


def _parts(entry: str | Section) -> tuple[str, str, str]:
    if isinstance(entry, Section):
        return entry.text("target"), entry.text("published"), entry.text("protocol") or "tcp"
    addresses, _, transport = entry.strip().partition("/")
    *_, outside, inside = ["", *addresses.split(":")]
    return inside, outside, transport.lower() or "tcp"


def _range(text: str, service: str) -> range:
    if text in ("", "0"):
        return range(0)
    first, _, last = text.partition("-")
    return range(port_number(first, service), port_number(last or first, service) + 1)
