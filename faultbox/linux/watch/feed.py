"""What the two sources of observations have in common."""

from abc import ABC, abstractmethod

from faultbox.linux.carrier import Question
from faultbox.linux.procfs import ProcFS
from faultbox.linux.seccomp import Condition
from faultbox.model.calls import TableEntry
from faultbox.model.observations import Phase, Witness

DNS_PAYLOAD_BYTES = 288
ENTROPY_DEVICES = (b"/dev/random", b"/dev/urandom")


def ask_about(syscall: str, glob: bytes | None = None, *, only_udp: bool = False) -> TableEntry:
    return TableEntry(syscall, 0, glob, False, None, only_udp=only_udp, watches=True)


class Feed(ABC):
    # What it needs from the service's filter, and from the shim's table.
    conditions: frozenset[Condition] = frozenset()
    entries: tuple[TableEntry, ...] = ()

    def __init__(self, proc: ProcFS, witness: Witness) -> None:
        self.proc = proc
        self.witness = witness
        self.phase = Phase.STARTING

    def enter(self, phase: Phase) -> None:
        self.phase = phase

    @abstractmethod
    def before(self, question: Question) -> None:
        """Sees each call that the shim asks about, unless a rule denies it."""

    @abstractmethod
    def settle(self) -> None:
        """Delivers what is in flight, while the callers' memory is still there to name them."""

    @abstractmethod
    def close(self) -> None: ...
