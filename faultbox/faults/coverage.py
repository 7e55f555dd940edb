"""Which syscalls a service's filter must hold. It is fixed before exec, but rules come later."""

from collections.abc import Iterable

from faultbox.faults.rules import resolve
from faultbox.model.families import near_misses
from faultbox.model.services import Service
from faultbox.model.syscall_names import SYSCALL_NAMES

# In a filter, stands for all that leading the service's traffic through the proxy takes.
PROXYING = "proxying"
# And this for all that tracking what is durable takes.
DURABILITY = "durability"


class FilterTooNarrow(Exception):  # noqa: N818 (the runner starts the test again)
    def __init__(self, service: str, syscalls: frozenset[str]) -> None:
        super().__init__(f"{service} needs {', '.join(sorted(syscalls))} in its filter")
        self.service = service
        self.syscalls = syscalls


def estimate(service: Service, words: Iterable[str]) -> frozenset[str]:
    """Whatever the spec's text could mean, and the look-alikes that explain an idle rule."""
    if not service.seccomp:
        return frozenset()
    named = [word for word in words if word in SYSCALL_NAMES]
    durability = [DURABILITY] if {"lose_unsynced", "power_cut"} & set(words) else []
    return frozenset(durability) | with_near_misses(
        syscall
        for name in (*named, *service.syscalls, *service.ops)
        for syscall in resolve(name, service.ops)
    )


def with_near_misses(syscalls: Iterable[str]) -> frozenset[str]:
    return frozenset().union(*map(near_misses, syscalls))
