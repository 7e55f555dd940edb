"""The fault windows of one test, and what their rules did."""

import itertools
from collections.abc import Callable, Sequence

from faultbox.faults.engine import ArmedRule
from faultbox.faults.firing import could_have_fired
from faultbox.model.errors import Code, Location
from faultbox.model.families import near_misses
from faultbox.model.results import Diagnostic, FaultReport
from faultbox.model.rules import Deny, Record, SyscallRule
from faultbox.model.services import TEST_DRIVER
from faultbox.targets.injector import Injector, Window
from faultbox.trace.log import EventLog


class Windows:
    def __init__(self, injector_of: Callable[[str], Injector], events: EventLog) -> None:
        self._injector = injector_of
        self._events = events
        self._numbers = itertools.count(1)
        self._open: dict[int, Window] = {}
        self._all: list[Window] = []

    def open(self, service: str, rules: Sequence[SyscallRule]) -> int:
        injector = self._injector(service)
        # First, so that no call which the rules hit comes before it in the trace.
        self._emit("fault_applied", service, rules)
        window = injector.arm(rules)
        number = next(self._numbers)
        self._open[number] = window
        self._all.append(window)
        return number

    def close(self, number: int) -> None:
        if not (window := self._open.pop(number, None)):
            return
        self._injector(window.service).disarm(window)
        self._emit("fault_removed", window.service, [armed.rule for armed in window.rules])
        for armed in _faults(window):
            if not armed.matched:
                rule = armed.rule
                fields = {"syscall": rule.keyword, "action": rule.action.kind, "rule": str(rule)}
                fields |= {"target": window.service, "label": rule.label}
                self._events.emit("fault_zero_traffic", window.service, fields)

    def close_all(self) -> None:
        for number in reversed(list(self._open)):
            self.close(number)

    def recorded_syscalls(self, service: str) -> frozenset[str]:
        return frozenset(
            syscall
            for window in self._all
            if window.service == service
            for armed in window.rules
            for syscall in armed.rule.syscalls
        )

    def reports(self) -> list[FaultReport]:
        return [_report(window, armed) for window in self._all for armed in _faults(window)]

    def idle_rules(self) -> list[tuple[Location | None, Diagnostic]]:
        """The rules that did nothing, other than by the luck of a probability."""
        return [
            (armed.rule.location, _explain_idle(window, armed))
            for window in self._all
            for armed in _faults(window)
            if not could_have_fired(armed.rule, armed.matched)
        ]

    def _emit(self, type: str, service: str, rules: Sequence[SyscallRule]) -> None:
        if faults := [rule for rule in rules if not isinstance(rule.action, Record)]:
            fields = {rule.keyword: str(rule.action) for rule in faults}
            fields |= {"target": service, "rules": "; ".join(map(str, faults))}
            self._events.emit(type, service, fields, after=[TEST_DRIVER])


def _faults(window: Window) -> list[ArmedRule]:
    return [armed for armed in window.rules if not armed.only_records]


def _report(window: Window, armed: ArmedRule) -> FaultReport:
    rule = armed.rule
    return FaultReport(
        service=window.service,
        syscall=rule.keyword,
        action=rule.action.kind,
        errno=rule.action.errno if isinstance(rule.action, Deny) else "",
        label=rule.label,
        rule=str(rule),
        matched=armed.matched,
        hits=armed.hits,
    )


def _explain_idle(window: Window, armed: ArmedRule) -> Diagnostic:
    rule = armed.rule
    alike = frozenset().union(*map(near_misses, rule.syscalls))
    made = [(name, count) for name, count in window.calls.most_common() if name in alike]
    calls = ", ".join(f"{name} {_times(count)}" for name, count in made)
    if armed.matched:
        hint = f"It matched {_times(armed.matched)}, too few for its nth= or after=."
    elif any(name in rule.syscalls for name, _ in made):
        hint = f"The service called {calls}, but on other files or peers, or under a newer rule."
    elif made:
        hint = f"The service called {calls} instead."
    else:
        hint = "The service made no such call while the rule was armed."
    message = f"{window.service}: {rule} never fired"
    return Diagnostic("warning", Code.FAULT_NOT_FIRED, message, hint, window.service)


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"
