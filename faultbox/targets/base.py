"""What every kind of target offers to the runner."""

import asyncio
import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import msgspec

from faultbox.faults.choices import ChoiceRecord
from faultbox.faults.schedule import Gate
from faultbox.linux.watch.watch import Watch
from faultbox.linux.watch.watching import Watching
from faultbox.model.addresses import AddressBook
from faultbox.model.errors import FaultboxError
from faultbox.model.observations import Territory, Witness
from faultbox.model.places import Places
from faultbox.model.results import ServiceLog
from faultbox.model.services import Interface, Service
from faultbox.model.suite import Suite
from faultbox.protocols.endpoint import Endpoint
from faultbox.proxy.switchboard import Switchboard
from faultbox.targets.injector import Injector
from faultbox.targets.resources import Resources
from faultbox.trace.log import EventLog


class Surroundings(msgspec.Struct, frozen=True):
    """What the targets of one test share."""

    suite: Suite
    loop: asyncio.AbstractEventLoop
    events: EventLog
    choices: ChoiceRecord
    addresses: AddressBook
    # For the test's logs; only we can read it.
    folder: Path
    # Hold the data folders: for this test, and for the run.
    data: Path
    lasting_data: Path
    resources: Resources
    # The syscalls that rules may name, by service.
    filters: Mapping[str, frozenset[str]]
    # Ends the test as errored. May be called from any thread.
    on_error: Callable[[FaultboxError], None]
    # Sleeps, unless the test ends meanwhile.
    pause: Callable[[float], None]
    # None when the contract detects nothing.
    watching: Watching | None
    witness_for: Callable[[Service, Places, Territory], Witness]
    # None when no traffic is proxied.
    switchboard: Switchboard | None = None
    # None unless schedules are explored.
    gate: Gate | None = None
    # The test's targets, by name.
    peers: dict[str, "Target"] = msgspec.field(default_factory=dict)

    def data_of(self, service: Service) -> Path:
        return (self.lasting_data if service.reuse else self.data) / service.name


class Exit(msgspec.Struct, frozen=True):
    """A wait status; None for a process that is not our child."""

    status: int | None

    @property
    def signal_name(self) -> str:
        if self.status is None or not os.WIFSIGNALED(self.status):
            return ""
        number = os.WTERMSIG(self.status)
        return signal.Signals(number).name if number < signal.SIGRTMIN else f"signal {number}"

    @property
    def shell_code(self) -> int:
        code = os.waitstatus_to_exitcode(self.status or 0)
        return code if code >= 0 else 128 - code

    @property
    def fields(self) -> dict[str, str]:
        name = self.signal_name
        return {"signal": name} if name else {"exit_code": str(self.shell_code)}

    def __str__(self) -> str:
        if self.status is None:
            return "ended"
        name = self.signal_name
        return f"was killed by {name}" if name else f"exited with status {self.shell_code}"


class Target(ABC):
    """One service, for the length of one test, or of several if it is reused."""

    # Whether it is served by our own process, where other namespaces cannot reach it.
    lives_in_faultbox = False

    def __init__(self, service: Service, surroundings: Surroundings) -> None:
        self.service = service
        self.surroundings = surroundings
        # Done when the service has ended without being told to.
        self.crashed: Future[Exit] = Future()
        # None when the service cannot take syscall faults.
        self.injector: Injector | None = None
        self.watch: Watch | None = None
        self.is_started = False
        # Has the test's thread run a function of the spec. Set before `start`.
        self.post: Callable[..., Future[Any]] | None = None

    @abstractmethod
    def prepare(self) -> None:
        """Checks what can be checked, before any service of the test starts."""

    @abstractmethod
    def announce(self) -> None:
        """Enters in the address book those of its addresses that are known before it starts."""

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def confirm_ready(self) -> None:
        """After the healthcheck has passed: raises if it was not this service that answered."""

    def settle(self) -> None:
        """Turns all that the service has done so far into events."""
        if self.injector:
            self.injector.settle()
        if self.watch:
            self.watch.settle()

    def bypass(self, interface: Interface, reconnect: bool) -> str:
        """Why its traffic to an interface may go past the proxy; usually nothing."""
        return ""

    def doubt(self) -> str:
        """Why this test, now over, must not pass; usually nothing."""
        return ""

    def suspend(self) -> None:  # noqa: B027 (only for targets that can be reused)
        """In place of `stop`: leaves the service running, with no rule armed."""

    def can_resume(self, surroundings: Surroundings) -> bool:
        return False

    def resume(self) -> None:  # noqa: B027
        """In place of `prepare` and `start`, once `surroundings` are a later test's."""

    @abstractmethod
    def stop(self) -> None:
        """Leaves nothing behind. Also called after a `start` that failed."""

    def endpoint(self, host: str, port: int) -> Endpoint:
        return Endpoint(host, port, self.service.env)

    def last_lines(self) -> list[str]:
        return []

    def save_logs(self) -> list[ServiceLog]:
        return []

    def emit(self, type: str, fields: dict[str, str], *, after: tuple[str, ...] = ()) -> None:
        """Records a `service_*` event."""
        dotted = type.replace("service_", "lifecycle.")
        self.surroundings.events.emit(
            type, self.service.name, fields, event_type=dotted, after=after
        )

    def _close_watch(self) -> None:
        watch, self.watch = self.watch, None
        if watch:
            watch.close()
