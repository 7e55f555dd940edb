"""What a service was seen to do. eBPF and seccomp both report in these terms."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

from faultbox.model.addresses import Address


class Phase(IntEnum):
    STARTING = 0
    TESTING = 1
    STOPPING = 2


class Frame(NamedTuple):
    # The base name of the program or library.
    module: str
    # Empty where the module has no symbol for it.
    function: str = ""
    is_go: bool = False
    in_go_library: bool = False


@dataclass(frozen=True)
class ClockRead:
    """Of the wall clock."""

    # False for a syscall that the program made itself.
    through_vdso: bool


@dataclass(frozen=True)
class EntropyDraw:
    # The device that was read; empty for getrandom.
    device: str = ""
    # glibc draws a key for its allocator in every process.
    by_allocator: bool = False


@dataclass(frozen=True)
class Traffic:
    """A TCP connection being opened, or a UDP datagram being sent."""

    destination: Address
    source_port: int = 0
    # The start of a datagram to a DNS port.
    payload: bytes = b""


@dataclass(frozen=True)
class FileChange:
    path: str


Activity = ClockRead | EntropyDraw | Traffic | FileChange


@dataclass(frozen=True)
class Observation:
    activity: Activity
    syscall: str
    pid: int
    phase: Phase
    # Innermost first; empty where the stack could not be read.
    frames: tuple[Frame, ...] = ()


class Witness(Protocol):
    """Takes in one service's observations. Thread-safe."""

    def saw(self, observation: Observation, count: int = 1) -> None: ...

    def saw_monotonic_reads(self, count: int) -> None: ...

    def missed(self, why: str) -> None:
        """Something may have happened unseen."""


@dataclass(frozen=True)
class Territory:
    """A service's own view of files."""

    # Where it may write, with links resolved.
    folders: tuple[str, ...]
    # Its "/", as we can reach it.
    root: str = "/"
