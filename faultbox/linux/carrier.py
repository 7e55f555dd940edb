"""What carries a service's syscalls to the rule engine, and the answers back."""

from collections.abc import Sequence
from typing import Protocol

import msgspec

from faultbox.linux.procfs import ProcFS
from faultbox.linux.wire import Report
from faultbox.model.calls import Call, TableEntry


class Question(msgspec.Struct, gc=False):
    """A call that stays blocked until the carrier is told to `proceed` or to `answer` it."""

    id: int
    call: Call
    args: Sequence[int]
    instruction: int
    # The errno that kept the carrier from seeing the call's file, or 0.
    unreadable: int = 0
    # A copy of the call's descriptor, where the table asked for one. The receiver closes it.
    descriptor: int | None = None


class Decider(Protocol):
    """Called on the carrier's thread, in the order in which the calls were made."""

    def asked(self, question: Question) -> None: ...

    def reported(self, report: Report) -> None: ...


class Carrier(Protocol):
    @property
    def proc(self) -> ProcFS:
        """The /proc in which the calls' thread ids are valid."""

    def set_table(self, entries: Sequence[TableEntry], spared: Sequence[bytes]) -> dict[str, int]:
        """Like `sync`, once the table is in force."""

    def sync(self) -> dict[str, int]:
        """Delivers all that is in flight, and returns how often each syscall was seen."""

    def is_waiting(self, question_id: int) -> bool:
        """Whether the caller is still in that call. Not for use on the carrier's thread."""

    def proceed(self, question_id: int, hide_vdso_from: int = 0) -> None: ...

    def answer(self, question_id: int, error: int, value: int = 0) -> None: ...
