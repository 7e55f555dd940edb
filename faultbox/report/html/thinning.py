"""Chooses which events a report shows, in memory that does not grow with the common ones."""

from collections import Counter, deque
from typing import Literal

from faultbox.bundle.trace_json import TraceEvent

Kind = Literal[
    "crash", "injected", "step_failed", "step", "window", "leak", "tolerated", "life", "other"
]
# One event, or a step's request and its answer.
Unit = tuple[TraceEvent, ...]

_KINDS: dict[str, Kind] = {
    "service_exited": "crash",
    "service_started": "life",
    "service_ready": "life",
    "fault_applied": "window",
    "fault_removed": "window",
    "fault_zero_traffic": "window",
    "step_send": "step",
}
_ALWAYS_KEPT = frozenset(["crash", "window", "leak", "tolerated", "life"])
_FAVOURED = frozenset(["injected", "step_failed"])
_FAVOUR = 4
_FIRST_CAP = 2048
_MOST_SAMPLED = 50_000
_MOST_WAITING = 1000
_TAIL = 50


def kind_of(event: TraceEvent) -> Kind:
    match event.type:
        case "syscall":
            decision = event.fields.get("decision", "allow")
            return "other" if decision.startswith("allow") else "injected"
        case "proxy":
            return "other" if event.fields.get("action", "forward") == "forward" else "injected"
        case "step_recv":
            return "step_failed" if event.fields.get("success") == "false" else "step"
        case "unmediated_io":
            return "tolerated" if event.fields.get("tolerated") == "true" else "leak"
    return _KINDS.get(event.type, "other")


class Sample:
    """The first of a series, its last few, and every nth between."""

    def __init__(self, weight: int, cap: int | None) -> None:
        self._weight = weight
        self._limit = None if cap is None else cap * weight
        self._stride = 1
        self._seen = 0
        self.spread: list[Unit] = []
        self.tail: deque[Unit] = deque(maxlen=_TAIL)

    def add(self, unit: Unit) -> None:
        self.tail.append(unit)
        if self._seen % self._stride == 0:
            self.spread.append(unit)
            if self._limit and len(self.spread) > self._limit:
                self._halve()
        self._seen += 1

    def shrink(self, cap: int) -> None:
        self._limit = cap * self._weight
        while len(self.spread) > self._limit:
            self._halve()
        self.tail = deque(self.tail, maxlen=min(_TAIL, cap))

    def _halve(self) -> None:
        del self.spread[1::2]
        self._stride *= 2


class Budget:
    """One cap for every series of the run, so that the longest are thinned first."""

    def __init__(self, keeps_all: bool) -> None:
        self._cap = None if keeps_all else _FIRST_CAP
        self._samples: list[Sample] = []
        self._open = 0
        self._held = 0

    def new_sample(self, weight: int) -> Sample:
        self._samples.append(Sample(weight, self._cap))
        return self._samples[-1]

    def end_test(self) -> None:
        self._held += sum(len(sample.spread) for sample in self._samples[self._open :])
        self._open = len(self._samples)
        while self._held > _MOST_SAMPLED and self.tighten():
            pass

    def tighten(self, factor: int = 2) -> bool:
        """False when there is nothing more to give up."""
        if self._cap is None or self._cap == 1:
            return False
        self._cap = max(1, self._cap // factor)
        for sample in self._samples:
            sample.shrink(self._cap)
        self._held = sum(len(sample.spread) for sample in self._samples)
        return True


class KeptEvents:
    """What is kept of one test."""

    def __init__(self, budget: Budget, failed: bool) -> None:
        self._budget = budget
        self._weight = _FAVOUR if failed else 1
        self._samples: dict[tuple[Kind, str, str], Sample] = {}
        self._waiting: dict[tuple[str | None, ...], list[TraceEvent]] = {}
        self._waiting_count = 0
        self.essential: list[TraceEvent] = []
        self.last: dict[Kind, TraceEvent] = {}
        self.seen: Counter[Kind] = Counter()

    def add(self, events: list[TraceEvent]) -> None:
        for event in events:
            kind = kind_of(event)
            self.seen[kind] += 1
            self.last[kind] = event
            if kind in _ALWAYS_KEPT:
                self.essential.append(event)
            elif event.type == "step_send" and self._waiting_count < _MOST_WAITING:
                self._waiting.setdefault(_step_key(event), []).append(event)
                self._waiting_count += 1
            else:
                unit = self._with_request(event) if event.type == "step_recv" else (event,)
                self._sample(kind, event).add(unit)

    def unanswered(self) -> list[TraceEvent]:
        return [request for requests in self._waiting.values() for request in requests]

    def sampled(self) -> list[Unit]:
        return [unit for each in self._samples.values() for unit in (*each.spread, *each.tail)]

    def _sample(self, kind: Kind, event: TraceEvent) -> Sample:
        key = (kind, event.type, event.service)
        if key not in self._samples:
            weight = self._weight * (_FAVOUR if kind in _FAVOURED else 1)
            self._samples[key] = self._budget.new_sample(weight)
        return self._samples[key]

    def _with_request(self, answer: TraceEvent) -> Unit:
        key = _step_key(answer)
        if key not in self._waiting:
            return (answer,)
        request = self._waiting[key].pop(0)
        self._waiting_count -= 1
        if not self._waiting[key]:
            del self._waiting[key]
        return request, answer


def _step_key(event: TraceEvent) -> tuple[str | None, ...]:
    return event.fields.get("target"), event.fields.get("method"), event.fields.get("path")
