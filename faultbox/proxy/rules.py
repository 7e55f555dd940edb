"""The protocol rules and partitions in force in one test. Only the event loop's thread uses it."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from faultbox.faults.choices import ChoiceRecord
from faultbox.faults.firing import fires
from faultbox.faults.schedule import Gate
from faultbox.model.protocol_rules import (
    Blackhole,
    Partition,
    ProtocolFault,
    ProtocolRule,
    Throttle,
)
from faultbox.model.services import Interface
from faultbox.protocols import codec
from faultbox.protocols.conversation import Request
from faultbox.trace.log import EventLog

_LONGEST_FIELD = 200


class Route(NamedTuple):
    caller: str
    interface: Interface


class ArmedProtocolRule(msgspec.Struct, eq=False):
    fault: ProtocolFault
    rule: ProtocolRule
    patterns: list[tuple[str, re.Pattern[str]]]
    clues: list[bytes]
    matched: int = 0
    hits: int = 0
    # The requests that it was shown and did not match, and the first of them.
    missed: int = 0
    near_miss: Request | None = None

    @property
    def on_connections(self) -> bool:
        """Whether it picks whole connections, not requests."""
        return isinstance(self.rule.action, Blackhole | Throttle) and not self.patterns

    def why_idle(self) -> str:
        if self.matched:
            return f"It matched {self.matched}, too few for its nth= or after=."
        if self.near_miss is None:
            return "Nothing was sent to the interface while the rule was armed."
        seen = " ".join(f'{name}="{_shown(value)}"' for name, value in self.near_miss.items())
        return f"It did not match {self.missed} request(s), of which the first had {seen}."

    def may_match(self, lowered: bytes) -> bool:
        """Until it has a near miss to show, it wants to see every request."""
        return self.near_miss is None or all(map(lowered.__contains__, self.clues))

    def matches(self, request: Request) -> bool:
        for name, pattern in self.patterns:
            value = request.get(name, ())
            for each in (value,) if isinstance(value, str) else value:
                if pattern.fullmatch(each):
                    break
            else:
                return False
        return True


class ArmedPartition(msgspec.Struct, eq=False):
    partition: Partition
    hits: int = 0


class Rulebook(msgspec.Struct):
    choices: ChoiceRecord
    events: EventLog
    gate: Gate | None = None
    # Newest first.
    rules: list[ArmedProtocolRule] = msgspec.field(default_factory=list)
    partitions: list[ArmedPartition] = msgspec.field(default_factory=list)
    # Traffic that went past an armed rule, because of which the test cannot pass.
    doubts: dict[str, None] = msgspec.field(default_factory=dict)

    def arm(self, fault: ProtocolFault) -> list[ArmedProtocolRule]:
        protocol = codec(fault.interface.protocol)
        armed = [
            ArmedProtocolRule(
                fault,
                rule,
                [(name, protocol.pattern(name, glob)) for name, glob in rule.matchers],
                [protocol.clue(name, glob) for name, glob in rule.matchers],
            )
            for rule in fault.rules
        ]
        self.rules = [*armed, *self.rules]
        return armed

    def rules_on(self, route: Route) -> list[ArmedProtocolRule]:
        return [
            armed
            for armed in self.rules
            if armed.fault.interface == route.interface
            and armed.fault.source in (None, route.caller)
        ]

    def cut(self, sender: str, receiver: str) -> ArmedPartition | None:
        return next(
            (each for each in self.partitions if each.partition.cuts(sender, receiver)), None
        )

    def decide(
        self, route: Route, rules: Iterable[ArmedProtocolRule], request: Request
    ) -> ArmedProtocolRule | None:
        """The first rule that fires."""
        passed_by = None
        for armed in rules:
            # A login counts only for rules that ask for it: a bare rule is about requests.
            if "login" in request and "command" not in dict(armed.patterns):
                continue
            if not armed.matches(request):
                armed.missed += 1
                armed.near_miss = armed.near_miss or request
                continue
            armed.matched += 1
            point = f"{route.interface} {armed.rule} @{route.caller}"
            if fires(armed.rule, armed.matched, self.choices, point):
                armed.hits += 1
                self._record_rule(route, armed, armed.rule.action.kind, request)
                return armed
            passed_by = passed_by or armed
        if passed_by:
            self._record_rule(route, passed_by, "forward", request)
        return None

    def record_cut(self, route: Route, armed: ArmedPartition, action: str) -> None:
        armed.hits += 1
        self._record(route, {"action": action, "rule": str(armed.partition)})

    def _record_rule(
        self, route: Route, armed: ArmedProtocolRule, action: str, request: Request
    ) -> None:
        fields = {name: _shown(value) for name, value in request.items()}
        label = {"label": armed.rule.label} if armed.rule.label else {}
        self._record(route, {"action": action, "rule": str(armed.rule)} | label | fields)

    def _record(self, route: Route, fields: dict[str, str]) -> None:
        caller, interface = route
        fields |= {"source": caller, "interface": interface.name, "protocol": interface.protocol}
        dotted = f"proxy.{fields['action']}"
        self.events.emit("proxy", interface.service, fields, event_type=dotted, after=[caller])


def _shown(value: str | Sequence[str]) -> str:
    text = value if isinstance(value, str) else " ".join(value[:_LONGEST_FIELD])
    text = text[:_LONGEST_FIELD] + "..." * (len(text) > _LONGEST_FIELD)
    return text.encode(errors="backslashreplace").decode()
