"""The windows of one test's protocol rules and partitions, and what those did."""

import asyncio
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from faultbox.faults.coverage import PROXYING, FilterTooNarrow
from faultbox.faults.firing import could_have_fired
from faultbox.model.errors import Code, Location
from faultbox.model.protocol_rules import Partition, ProtocolFault
from faultbox.model.results import Diagnostic, FaultReport
from faultbox.model.services import TEST_DRIVER, Interface
from faultbox.proxy.rules import ArmedPartition, ArmedProtocolRule, Rulebook
from faultbox.targets.base import Surroundings


@dataclass
class _Window:
    service: str
    description: str
    rules: list[ArmedProtocolRule] = field(default_factory=list)
    partition: ArmedPartition | None = None


class ProxyWindows:
    """Its windows have negative numbers, to keep them apart from those of syscall rules."""

    def __init__(self, surroundings: Surroundings) -> None:
        self._around = surroundings
        self._book = Rulebook(surroundings.choices, surroundings.events, surroundings.gate)
        self._numbers = itertools.count(-1, -1)
        self._open: dict[int, _Window] = {}
        self._all: list[_Window] = []
        if surroundings.switchboard:
            self._change(lambda: None)

    @property
    def doubts(self) -> list[str]:
        return list(self._book.doubts)

    def open(self, fault: ProtocolFault | Partition) -> int:
        if not self._around.switchboard:
            raise FilterTooNarrow(next(iter(self._around.suite.services)), frozenset([PROXYING]))
        if isinstance(fault, Partition):
            window = _Window(fault.a, str(fault), partition=ArmedPartition(fault))
        else:
            rules = "; ".join(map(str, fault.rules))
            window = _Window(fault.interface.service, f"{_scope(fault)}: {rules}")
        self._emit("fault_applied", window)
        self._change(lambda: self._arm(window, fault))
        self._note_bypasses(fault)
        number = next(self._numbers)
        self._open[number] = window
        self._all.append(window)
        return number

    def close(self, number: int) -> None:
        if not (window := self._open.pop(number, None)):
            return
        # Datagrams that the services have sent must still meet the rules.
        for peer in self._around.peers.values():
            if peer.injector:
                peer.injector.flush()
        self._change(lambda: self._disarm(window))
        self._emit("fault_removed", window)
        for report in self._reports(window):
            if not report.matched:
                fields = {"target": report.service, "action": report.action, "rule": report.rule}
                self._around.events.emit("fault_zero_traffic", report.service, fields)

    def close_all(self) -> None:
        for number in reversed(list(self._open)):
            self.close(number)

    def end(self) -> None:
        """Once the test's services have stopped: leaves no rule, and no connection of theirs."""
        if switchboard := self._around.switchboard:
            services = self._around.suite.services.values()
            lasting = [service.name for service in services if service.outlives_test]
            self._book.rules, self._book.partitions = [], []
            self._change(lambda: switchboard.drop_callers_except(lasting))

    def reports(self) -> list[FaultReport]:
        return [report for window in self._all for report in self._reports(window)]

    def idle_rules(self) -> Iterator[tuple[Location | None, Diagnostic]]:
        for window in self._all:
            if window.partition and not window.partition.hits:
                hint = "Neither service sent the other anything while it was in force."
                yield window.partition.partition.location, _idle(window, window.description, hint)
            for armed in window.rules:
                if not could_have_fired(armed.rule, armed.matched):
                    what = f"{_scope(armed.fault)}: {armed.rule}"
                    yield armed.rule.location, _idle(window, what, armed.why_idle())

    def _arm(self, window: _Window, fault: ProtocolFault | Partition) -> None:
        if isinstance(fault, ProtocolFault):
            window.rules = self._book.arm(fault)
        elif window.partition:
            self._book.partitions.append(window.partition)

    def _disarm(self, window: _Window) -> None:
        book = self._book
        book.rules = [armed for armed in book.rules if armed not in window.rules]
        book.partitions = [armed for armed in book.partitions if armed is not window.partition]

    def _change(self, edit: Callable[[], None]) -> None:
        async def change() -> None:
            assert self._around.switchboard
            edit()
            self._around.switchboard.use(self._book)

        asyncio.run_coroutine_threadsafe(change(), self._around.loop).result()

    def _note_bypasses(self, fault: ProtocolFault | Partition) -> None:
        for caller, interface in self._routes(fault):
            peer = self._around.peers[caller]
            if peer.is_started and (doubt := peer.bypass(interface, fault.reconnect)):
                self._book.doubts[doubt] = None

    def _routes(self, fault: ProtocolFault | Partition) -> list[tuple[str, Interface]]:
        services = self._around.suite.services
        if isinstance(fault, Partition):
            pairs = ((fault.a, fault.b), (fault.b, fault.a))
            return [(caller, each) for caller, to in pairs for each in services[to].interfaces]
        others = (name for name in services if name != fault.interface.service)
        return [(caller, fault.interface) for caller in others if fault.source in (None, caller)]

    def _reports(self, window: _Window) -> Iterator[FaultReport]:
        if cut := window.partition:
            text = window.description
            yield FaultReport(
                window.service, cut.partition.b, "partition", "", "", text, cut.hits, cut.hits
            )
        for armed in window.rules:
            rule, name = armed.rule, armed.fault.interface.name
            text = f"{name} {rule}"
            yield FaultReport(
                window.service,
                name,
                rule.action.kind,
                "",
                rule.label,
                text,
                armed.matched,
                armed.hits,
            )

    def _emit(self, type: str, window: _Window) -> None:
        fields = {"target": window.service, "rules": window.description}
        self._around.events.emit(type, window.service, fields, after=[TEST_DRIVER])


def _scope(fault: ProtocolFault) -> str:
    return f"{fault.interface}" + (f" from {fault.source}" if fault.source else "")


def _idle(window: _Window, what: str, hint: str) -> Diagnostic:
    return Diagnostic("warning", Code.FAULT_NOT_FIRED, f"{what} never fired", hint, window.service)
