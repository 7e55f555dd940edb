"""Windows of protocol rules and of partitions, and the book in which the proxy finds them."""

import asyncio
from collections.abc import Callable, Iterable, Iterator

from faultbox.faults.coverage import PROXYING, FilterTooNarrow
from faultbox.faults.firing import could_have_fired
from faultbox.model.protocol_rules import Partition, ProtocolFault
from faultbox.model.results import FaultReport
from faultbox.model.services import Interface
from faultbox.proxy.rules import ArmedPartition, ArmedProtocolRule, Rulebook
from faultbox.run.windows import IdleRule, Window
from faultbox.targets.base import Surroundings


class Proxying:
    """One test's use of the proxy."""

    def __init__(self, surroundings: Surroundings) -> None:
        self.around = surroundings
        self.book = Rulebook(surroundings.choices, surroundings.events, surroundings.gate)
        if surroundings.switchboard:
            self.change(lambda: None)

    @property
    def doubts(self) -> list[str]:
        return list(self.book.doubts)

    def window_for(self, fault: ProtocolFault | Partition) -> Window:
        if not self.around.switchboard:
            raise FilterTooNarrow(next(iter(self.around.suite.services)), frozenset([PROXYING]))
        if isinstance(fault, Partition):
            return _PartitionWindow(self, fault)
        return _RuleWindow(self, fault)

    def change(self, edit: Callable[[], None]) -> None:
        async def change() -> None:
            assert self.around.switchboard
            edit()
            self.around.switchboard.use(self.book)

        asyncio.run_coroutine_threadsafe(change(), self.around.loop).result()

    def withdraw(self, edit: Callable[[], None]) -> None:
        # Datagrams that the services have sent must still meet the rules.
        for peer in self.around.peers.values():
            if peer.injector:
                peer.injector.flush()
        self.change(edit)

    def note_bypasses(self, routes: Iterable[tuple[str, Interface]], reconnect: bool) -> None:
        for caller, interface in routes:
            peer = self.around.peers[caller]
            if peer.is_started and (doubt := peer.bypass(interface, reconnect)):
                self.book.doubts[doubt] = None

    def end(self) -> None:
        """Once the test's services have stopped: leaves no rule, and no connection of theirs."""
        if switchboard := self.around.switchboard:
            services = self.around.suite.services.values()
            lasting = [service.name for service in services if service.outlives_test]
            self.book.rules, self.book.partitions = [], []
            self.change(lambda: switchboard.drop_callers_except(lasting))


class _RuleWindow(Window):
    is_in_proxy = True

    def __init__(self, proxying: Proxying, fault: ProtocolFault) -> None:
        self._scope = f"{fault.interface}" + (f" from {fault.source}" if fault.source else "")
        service, rules = fault.interface.service, "; ".join(map(str, fault.rules))
        super().__init__(service, {"target": service, "rules": f"{self._scope}: {rules}"})
        self._proxying = proxying
        self._fault = fault
        self._armed: list[ArmedProtocolRule] = []

    def arm(self) -> None:
        proxying, fault = self._proxying, self._fault
        proxying.change(lambda: self._armed.extend(proxying.book.arm(fault)))
        others = (name for name in proxying.around.suite.services if name != self.service)
        routes = ((name, fault.interface) for name in others if fault.source in (None, name))
        proxying.note_bypasses(routes, fault.reconnect)

    def disarm(self) -> None:
        def remove() -> None:
            book = self._proxying.book
            book.rules = [armed for armed in book.rules if armed not in self._armed]

        self._proxying.withdraw(remove)

    def reports(self) -> Iterator[FaultReport]:
        interface = self._fault.interface.name
        for armed in self._armed:
            yield FaultReport(
                service=self.service,
                syscall=interface,
                action=armed.rule.action.kind,
                errno="",
                label=armed.rule.label,
                rule=f"{interface} {armed.rule}",
                matched=armed.matched,
                hits=armed.hits,
            )

    def idle_rules(self) -> Iterator[IdleRule]:
        for armed in self._armed:
            if not could_have_fired(armed.rule, armed.matched):
                what = f"{self._scope}: {armed.rule}"
                yield self._idle(armed.rule.location, what, armed.why_idle())


class _PartitionWindow(Window):
    is_in_proxy = True

    def __init__(self, proxying: Proxying, partition: Partition) -> None:
        super().__init__(partition.a, {"target": partition.a, "rules": str(partition)})
        self._proxying = proxying
        self._armed = ArmedPartition(partition)

    def arm(self) -> None:
        proxying, cut = self._proxying, self._armed.partition
        proxying.change(lambda: proxying.book.partitions.append(self._armed))
        services, pairs = proxying.around.suite.services, ((cut.a, cut.b), (cut.b, cut.a))
        routes = ((caller, each) for caller, to in pairs for each in services[to].interfaces)
        proxying.note_bypasses(routes, cut.reconnect)

    def disarm(self) -> None:
        def remove() -> None:
            book = self._proxying.book
            book.partitions = [armed for armed in book.partitions if armed is not self._armed]

        self._proxying.withdraw(remove)

    def reports(self) -> Iterator[FaultReport]:
        cut, hits = self._armed.partition, self._armed.hits
        yield FaultReport(cut.a, cut.b, "partition", "", "", str(cut), hits, hits)

    def idle_rules(self) -> Iterator[IdleRule]:
        if not self._armed.hits:
            hint = "Neither service sent the other anything while it was in force."
            yield self._idle(self._armed.partition.location, str(self._armed.partition), hint)
