"""A window of rules on one service's syscalls."""

from collections import Counter
from collections.abc import Iterator, Sequence

from faultbox.faults.engine import ArmedRule
from faultbox.faults.firing import could_have_fired
from faultbox.model.families import near_misses
from faultbox.model.results import FaultReport
from faultbox.model.rules import Deny, Record, SyscallRule
from faultbox.run.windows import IdleRule, Window
from faultbox.targets.injector import Injector


class SyscallWindow(Window):
    def __init__(self, injector: Injector, rules: Sequence[SyscallRule]) -> None:
        service = injector.engine.service
        faults = [rule for rule in rules if not isinstance(rule.action, Record)]
        described = {rule.keyword: str(rule.action) for rule in faults}
        if faults:
            described |= {"target": service, "rules": "; ".join(map(str, faults))}
        super().__init__(service, described)
        self.rules = rules
        self._injector = injector

    def arm(self) -> None:
        self._armed = self._injector.arm(self.rules)

    def disarm(self) -> None:
        self._injector.disarm(self._armed)

    def reports(self) -> Iterator[FaultReport]:
        for armed in self._faults():
            rule = armed.rule
            yield FaultReport(
                service=self.service,
                syscall=rule.keyword,
                action=rule.action.kind,
                errno=rule.action.errno if isinstance(rule.action, Deny) else "",
                label=rule.label,
                rule=str(rule),
                matched=armed.matched,
                hits=armed.hits,
            )

    def idle_rules(self) -> Iterator[IdleRule]:
        for armed in self._faults():
            if not could_have_fired(armed.rule, armed.matched):
                hint = _why_idle(armed, self._armed.calls)
                yield self._idle(armed.rule.location, f"{self.service}: {armed.rule}", hint)

    def describe_unmatched(self, report: FaultReport) -> dict[str, str]:
        fields = {"syscall": report.syscall, "action": report.action, "rule": report.rule}
        return fields | {"target": self.service, "label": report.label}

    def _faults(self) -> list[ArmedRule]:
        return [armed for armed in self._armed.rules if not armed.only_records]


def _why_idle(armed: ArmedRule, calls: Counter[str]) -> str:
    if armed.matched:
        return f"It matched {_times(armed.matched)}, too few for its nth= or after=."
    alike = frozenset().union(*map(near_misses, armed.rule.syscalls))
    made = {name: count for name, count in calls.most_common() if name in alike}
    listed = ", ".join(f"{name} {_times(count)}" for name, count in made.items())
    if any(name in armed.rule.syscalls for name in made):
        return f"The service called {listed}, but on other files or peers, or under a newer rule."
    if made:
        return f"The service called {listed} instead."
    return "The service made no such call while the rule was armed."


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"
