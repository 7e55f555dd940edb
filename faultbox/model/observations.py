"""What a service was seen to do. eBPF and seccomp both report in these terms."""

from enum import IntEnum
from typing import NamedTuple, Protocol

import msgspec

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


class ClockRead(msgspec.Struct, frozen=True):
    """Of the wall clock."""

    # False for a syscall that the program made itself.
    through_vdso: bool


class EntropyDraw(msgspec.Struct, frozen=True):
    # The device that was read; empty for getrandom.
    device: str = ""
    # glibc draws a key for its allocator in every process.
    by_allocator: bool = False


class Traffic(msgspec.Struct, frozen=True):
    """A TCP connection being opened, or a UDP datagram being sent."""

    destination: Address
    source_port: int = 0
    # The start of a datagram to a DNS port.
    payload: bytes = b""


class FileChange(msgspec.Struct, frozen=True):
    path: str


Activity = ClockRead | EntropyDraw | Traffic | FileChange


class Observation(msgspec.Struct, frozen=True):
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


class Territory(msgspec.Struct, frozen=True):
    """A service's own view of files."""

    # Where it may write, with links resolved.
    folders: tuple[str, ...]
    # Its "/", as we can reach it.
    root: str = "/"
