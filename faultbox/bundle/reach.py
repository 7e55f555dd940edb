"""What a spec touches that no bundle can hold, and that a replay therefore needs consent for."""

from faultbox.model.sources import Attached, Container, Remote
from faultbox.model.suite import Suite

ALLOW_LIVE = "--allow-live"


def outside_reach(suite: Suite) -> list[str]:
    """A sentence for each running process, remote host and mounted folder."""
    found = []
    for name, service in suite.services.items():
        match service.source:
            case Attached() as process:
                found.append(f'"{name}" attaches to {process}')
            case Remote():
                addresses = ", ".join(interface.address for interface in service.interfaces)
                found.append(f'"{name}" is remote, at {addresses}')
            case Container(mounts=mounts):
                for outside, inside in mounts.items():
                    kind = "the host's" if outside.startswith("/") else "the Docker volume"
                    found.append(f'"{name}" mounts {kind} {outside} at {inside}')
    return found


def attached_pids(suite: Suite) -> dict[str, int]:
    """By service, for those that name their process by its id."""
    return {
        name: service.source.pid
        for name, service in suite.services.items()
        if isinstance(service.source, Attached) and service.source.pid is not None
    }
