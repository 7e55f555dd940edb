"""Leak detection over a run: the contract in force, and each test's ledgers."""

from typing import Any

from msgspec.structs import replace

from faultbox.leaks.detector import Scope
from faultbox.leaks.judgement import Judgement
from faultbox.leaks.ledger import DETECTORS, Ledger
from faultbox.linux.watch.watching import Watching
from faultbox.model.addresses import AddressBook
from faultbox.model.determinism import Contract, Telemetry
from faultbox.model.observations import Territory, Witness
from faultbox.model.places import Places
from faultbox.model.results import RunOptions
from faultbox.model.services import Service
from faultbox.model.sources import Attached, Container, Program, Remote
from faultbox.model.suite import Suite
from faultbox.trace.log import EventLog


class Detection:
    def __init__(self, suite: Suite, options: RunOptions) -> None:
        self.suite = suite
        self.contract = _in_force(suite.contract, options)
        detects = self.contract.level == "L1" and suite.services
        self.watching = Watching(self.contract.declared) if detects else None
        self.gaps: dict[str, None] = {}

    def close(self) -> None:
        if self.watching:
            self.watching.close()

    def notices(self) -> list[str]:
        watching, notices = self.watching, []
        if watching and watching.no_ebpf:
            notices.append(f"leaks are watched through seccomp, not eBPF: {watching.no_ebpf}")
        if watching and watching.no_patch:
            notices.append(f"hiding the vDSO instead of patching it: {watching.no_patch}")
        return notices

    def describe(self) -> dict[str, Any]:
        """For env.json."""
        if not (watching := self.watching):
            return {"detectors": []}
        unseen = [
            f"{name}: its vDSO was not patched, so clock reads through it went unseen"
            for name, is_patched in watching.attached.items()
            if not is_patched
        ]
        described: dict[str, Any] = {
            "detectors": [category.value for category in DETECTORS],
            "fed_by": "seccomp" if watching.no_ebpf else "ebpf",
            "notices": self.notices(),
            "gaps": [*self.gaps, *unseen],
        }
        sources = (service.source for service in self.suite.services.values())
        if any(isinstance(source, Program | Container) for source in sources):
            described["vdso"] = watching.vdso_method
        if watching.attached:
            described["attached_vdso"] = {
                name: "patched" if is_patched else "unpatched"
                for name, is_patched in watching.attached.items()
            }
        return described


class Leaks:
    """Those of one test."""

    def __init__(self, detection: Detection, addresses: AddressBook, events: EventLog) -> None:
        self._detection = detection
        self._addresses = addresses
        self._events = events
        self._ledgers: list[Ledger] = []

    def witness_for(self, service: Service, places: Places, territory: Territory) -> Witness:
        detection = self._detection
        hidden = bool(detection.watching and detection.watching.no_patch)
        services = detection.suite.services
        hosts = (each.source.host for each in services.values() if isinstance(each.source, Remote))
        names = frozenset((*services, *hosts))
        scope = Scope(service, names, self._addresses, places, territory, hidden)
        self._ledgers.append(Ledger(scope, frozenset(detection.contract.allow), self._events))
        return self._ledgers[-1]

    def telemetry(self) -> dict[str, Telemetry]:
        return {ledger.service: ledger.telemetry for ledger in self._ledgers}

    def judge(self) -> Judgement:
        """Once the services have stopped."""
        for ledger in self._ledgers:
            self._detection.gaps.update({f"{ledger.service}: {gap}": None for gap in ledger.gaps})
        services = self._detection.suite.services.values()
        attached = frozenset(each.name for each in services if isinstance(each.source, Attached))
        return Judgement(self._detection.contract, self._ledgers, attached)


def _in_force(contract: Contract, options: RunOptions) -> Contract:
    contract = replace(contract, allow=(*contract.allow, *options.allow))
    if options.strict_determinism is None:
        return contract
    strict = options.strict_determinism
    return replace(contract, strict=strict, declared=contract.declared or strict)
