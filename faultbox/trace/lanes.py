"""A trace without what may vary between two runs of one seed, and how two of them differ.

Events fall into lanes: the test's own chain of steps and fault windows, each service's life, and
each kind of call on each file. Order within a lane must repeat; order across lanes need not.
"""

import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import zip_longest

import msgspec

from faultbox.model.events import Event
from faultbox.model.places import Places
from faultbox.model.services import TEST_DRIVER

_NOWHERE = Places("", "", "", "")
_PORT = re.compile(r"(localhost|\b\d{1,3}(?:\.\d{1,3}){3}|\[[\da-f:]+\]):\d{1,5}\b")
_DRIVER_FIELDS = {
    "step_send": ("target", "method", "path", "key"),
    "step_recv": ("target", "success", "status_code", "error"),
    "fault_applied": ("target", "rules"),
    "fault_removed": ("target", "rules"),
    "fault_zero_traffic": ("target", "rule"),
}
_LIFE_FIELDS = {
    "service_started": (),
    "service_ready": (),
    "service_killed": ("lose_unsynced",),
    "service_restarted": (),
    "service_exited": ("exit_code", "signal"),
}


class Difference(msgspec.Struct, frozen=True):
    lane: str
    # From 1, within the lane.
    number: int
    # None where that run has no such event.
    first: str | None
    second: str | None

    def describe(self, first_name: str, second_name: str) -> str:
        width = max(len(first_name), len(second_name)) + 1
        return (
            f"event {self.number} of [{self.lane}] differs\n"
            f"  {first_name + ':':{width}} {self.first or '(no such event)'}\n"
            f"  {second_name + ':':{width}} {self.second or '(no such event)'}"
        )


class _Lane(msgspec.Struct):
    # Eight bytes an event: which text, and how far into the whole trace.
    texts: "array[int]" = msgspec.field(default_factory=lambda: array("I"))
    positions: "array[int]" = msgspec.field(default_factory=lambda: array("I"))


class Lanes:
    def __init__(self, entries: Iterable[tuple[str, str]]) -> None:
        """`entries` are a lane's name and an event's text, in the trace's order."""
        self._lanes: dict[str, _Lane] = {}
        numbers: dict[str, int] = {}
        for position, (name, text) in enumerate(entries):
            lane = self._lanes.get(name) or self._lanes.setdefault(name, _Lane())
            lane.texts.append(numbers.setdefault(text, len(numbers)))
            lane.positions.append(position)
        self._texts = list(numbers)

    @classmethod
    def of(cls, events: Iterable[Event], mask: Callable[[str], str] = str) -> "Lanes":
        mask = lru_cache(maxsize=1024)(mask)
        return cls((mask(lane), mask(text)) for lane, text in _normalised(events))

    def names(self) -> list[str]:
        return sorted(self._lanes)

    def texts(self, name: str) -> Iterator[str]:
        return (self._texts[number] for number in self._lanes.get(name, _Lane()).texts)

    def first_difference(self, other: "Lanes") -> Difference | None:
        found = []
        for name in sorted({*self._lanes, *other._lanes}):
            pairs = enumerate(zip_longest(self.texts(name), other.texts(name)))
            if mismatch := next((each for each in pairs if each[1][0] != each[1][1]), None):
                index, (mine, theirs) = mismatch
                position = (other if mine is None else self)._lanes[name].positions[index]
                found.append((position, Difference(name, index + 1, mine, theirs)))
        return min(found, key=lambda each: each[0])[1] if found else None


def _normalised(events: Iterable[Event]) -> Iterator[tuple[str, str]]:
    places: dict[str, Places] = {}
    for event in events:
        fields = event.fields
        if event.type == "service_started":
            places[event.service] = Places.from_fields(fields)
        if event.type == "syscall":
            place = places.get(event.service, _NOWHERE).stable_name(fields.get("path", ""))
            lane = f"{event.service} {fields.get('syscall')}" + (f" {place}" if place else "")
            yield one_line(lane), fields.get("decision", "allow")
        elif event.type == "proxy":
            lane = f"{event.service}.{fields.get('interface')} from {fields.get('source')}"
            yield one_line(lane), _text(event, ("action", "rule"))
        elif event.type in _DRIVER_FIELDS:
            yield TEST_DRIVER, _text(event, _DRIVER_FIELDS[event.type])
        elif event.type in _LIFE_FIELDS:
            yield event.service, _text(event, _LIFE_FIELDS[event.type])


def _text(event: Event, names: tuple[str, ...]) -> str:
    fields = event.fields
    if "error" in fields:
        fields = fields | {"error": _PORT.sub(r"\1:$PORT", fields["error"])}
    shown = (f"{name}={fields[name]}" for name in names if fields.get(name))
    return one_line(" ".join((event.type, *shown)))


def one_line(text: str) -> str:
    """Also without a space at its end, which an editor would remove."""
    text = text if text.isprintable() else repr(text)[1:-1]
    return text[:-1] + r"\x20" if text.endswith(" ") else text
