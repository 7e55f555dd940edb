"""The one interface through which a spec reaches a running test."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from faultbox.model.events import Event
from faultbox.model.protocol_rules import Partition, ProtocolFault
from faultbox.model.results import Diagnostic, Verdict
from faultbox.model.rules import SyscallRule
from faultbox.model.services import Interface
from faultbox.model.steps import StepResult

# The main thread never sleeps longer at a time. Signal handlers run only there, and a signal that
# lands on another thread does not wake it.
SIGNAL_LATENCY = 0.1


class Live(Protocol):
    """Safe to call from any thread.

    What can block for long returns a future, so that the spec can serve callbacks meanwhile.
    Any exception from here must reach the runner as the same object.
    """

    @property
    def is_rehearsal(self) -> bool:
        """True while a test is only planned: nothing runs, so nothing may be waited for."""

    @property
    def ended(self) -> Future[Verdict]:
        """Done once something outside the body (a timeout, an interrupt) has ended the test."""

    def step(
        self, interface: Interface, name: str, arguments: Mapping[str, Any]
    ) -> Future[StepResult]:
        """Raises SpecError at once for a bad step or argument."""

    def sleep(self, seconds: float) -> Future[None]: ...

    def arm(self, service: str, rules: Sequence[SyscallRule]) -> int:
        """Opens a window in which the rules are in force, and returns its number."""

    def arm_proxy(self, fault: ProtocolFault | Partition) -> int:
        """Like `arm`. The rules have passed their protocol's `Codec.check`."""

    def disarm(self, window: int) -> None: ...

    def release(self, service: str) -> None:
        """Lets go of the calls that `hold` has parked."""

    def crash(self, service: str, lose_unsynced: bool) -> None: ...

    def restart(self, service: str) -> Future[None]: ...

    def set_paused(self, service: str, paused: bool) -> None: ...

    def advance_clock(self, service: str, nanoseconds: int) -> None: ...

    def choose(self, choice: str, labels: Sequence[str]) -> int:
        """Which option this leaf takes."""

    def start_order(self, point: str, branches: int) -> list[int]: ...

    def branches_changed(self, by: int) -> None: ...

    def leave_unordered(self, service: str) -> None: ...

    def events(self, after_seq: int = 0) -> Iterator[Event]:
        """Every event so far, including those that were still in flight when this was called."""

    def recorded_syscalls(self, service: str) -> frozenset[str]:
        """The syscalls that a rule or trace has covered at some time in this test."""

    def count_assertion(self) -> None: ...

    def diagnose(self, diagnostic: Diagnostic) -> None: ...
