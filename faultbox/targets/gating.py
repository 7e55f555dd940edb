"""Brings a service's calls on its own files to the gate, while schedules are explored."""

from collections.abc import Callable
from functools import partial

from faultbox.faults import globs
from faultbox.faults.schedule import Gate
from faultbox.linux.carrier import Question
from faultbox.linux.seccomp import Condition
from faultbox.linux.watch.feed import ask_about
from faultbox.model.families import FAMILIES
from faultbox.model.places import Places

_CALLS = (
    *(
        name
        for family in ("open", "read", "write", "fsync", "rename", "unlink")
        for name in FAMILIES[family]
    ),
    "ftruncate",
)


class FileGate:
    """A `Tap`."""

    conditions = frozenset(map(Condition, _CALLS))

    def __init__(self, service: str, gate: Gate, places: Places, folders: tuple[str, ...]) -> None:
        self._service = service
        self._gate = gate
        self._places = places
        self._globs = [globs.below(folder) for folder in folders]
        self.entries = tuple(ask_about(name, glob) for name in _CALLS for glob in self._globs)

    def before(self, question: Question) -> bool:
        return False

    def guard(self, question: Question, proceed: Callable[[], None]) -> Callable[[], None]:
        call = question.call
        if call.syscall not in _CALLS or not self._gate.holds(self._service):
            return proceed
        if not any(globs.matches(glob, call.paths[0]) for glob in self._globs):
            return proceed
        place = self._places.stable_name(call.paths[0].decode(errors="backslashreplace"))
        return partial(self._gate.hold, self._service, f"{call.syscall} {place}", proceed)
