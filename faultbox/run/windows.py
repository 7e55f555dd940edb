"""The fault windows of one test: rules that were armed together, and what they did."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from faultbox.model.errors import Code, Location
from faultbox.model.results import Diagnostic, FaultReport
from faultbox.model.services import TEST_DRIVER
from faultbox.trace.log import EventLog


class IdleRule(NamedTuple):
    """One that did nothing, other than by the luck of a probability."""

    location: Location | None
    diagnostic: Diagnostic


class Window(ABC):
    is_in_proxy = False

    def __init__(self, service: str, described: dict[str, str]) -> None:
        """`described` goes into the window's events. Without it, there are none."""
        self.service = service
        self.described = described

    @abstractmethod
    def arm(self) -> None: ...

    @abstractmethod
    def disarm(self) -> None: ...

    @abstractmethod
    def reports(self) -> Iterator[FaultReport]: ...

    @abstractmethod
    def idle_rules(self) -> Iterator[IdleRule]: ...

    def describe_unmatched(self, report: FaultReport) -> dict[str, str]:
        return {"target": self.service, "action": report.action, "rule": report.rule}

    def _idle(self, location: Location | None, what: str, hint: str) -> IdleRule:
        message = f"{what} never fired"
        return IdleRule(
            location, Diagnostic("warning", Code.FAULT_NOT_FIRED, message, hint, self.service)
        )


class Windows:
    def __init__(self, events: EventLog) -> None:
        self._events = events
        # By number, in the order in which they were opened.
        self.all: dict[int, Window] = {}
        self._numbers = itertools.count(1)
        self._open: dict[int, Window] = {}

    def open(self, window: Window) -> int:
        # First, so that nothing which the rules hit comes before it in the trace.
        self._emit("fault_applied", window)
        window.arm()
        number = next(self._numbers)
        self.all[number] = self._open[number] = window
        return number

    def close(self, number: int) -> None:
        if not (window := self._open.pop(number, None)):
            return
        window.disarm()
        self._emit("fault_removed", window)
        for report in window.reports():
            if not report.matched:
                fields = window.describe_unmatched(report)
                self._events.emit("fault_zero_traffic", window.service, fields)

    def close_all(self) -> None:
        for number in reversed(self._in_order()):
            self.close(number)

    def reports(self) -> list[FaultReport]:
        return [each for number in self._in_order() for each in self.all[number].reports()]

    def idle_rules(self) -> list[IdleRule]:
        return [each for number in self._in_order() for each in self.all[number].idle_rules()]

    def _in_order(self) -> list[int]:
        return sorted(self.all, key=lambda number: self.all[number].is_in_proxy)

    def _emit(self, type: str, window: Window) -> None:
        if window.described:
            self._events.emit(type, window.service, dict(window.described), after=[TEST_DRIVER])
