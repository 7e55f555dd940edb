"""Others than rules that want to see a service's calls before they happen."""

import contextlib
from collections.abc import Callable
from typing import Protocol, runtime_checkable

from faultbox.linux.carrier import Question
from faultbox.linux.procfs import ProcFS
from faultbox.linux.seccomp import Condition
from faultbox.linux.sockets import parse_sockaddr
from faultbox.linux.transfers import Transfer
from faultbox.linux.watch.feed import ask_about
from faultbox.model.addresses import AddressBook
from faultbox.model.calls import TableEntry
from faultbox.trace.log import EventLog


class Tap(Protocol):
    @property
    def conditions(self) -> frozenset[Condition]:
        """What it needs in the filter."""

    @property
    def entries(self) -> tuple[TableEntry, ...]:
        """What it needs in the shim's table."""

    def before(self, question: Question) -> bool:
        """Sees every call that is asked about and not denied. True hides the vDSO after it."""


@runtime_checkable
class Claimant(Tap, Protocol):
    def claim(self, question: Question) -> Callable[[], None] | None:
        """What to do in place of letting the call proceed, if it is one of its own."""


class Connections:
    """Merges vector clocks when a service connects to another."""

    conditions = frozenset([Condition("connect")])
    entries = (ask_about("connect"),)

    def __init__(self, service: str, proc: ProcFS, addresses: AddressBook, events: EventLog):
        self._service = service
        self._proc = proc
        self._addresses = addresses
        self._events = events

    def before(self, question: Question) -> bool:
        if question.call.syscall == "connect":
            with contextlib.suppress(PermissionError):
                address = parse_sockaddr("tcp", Transfer(self._proc, question).destination())
                if interface := self._addresses.interface_at(address):
                    self._events.link(self._service, interface.service)
        return False
