"""Runs the detectors over one service's observations, and keeps what they find."""

import threading

import msgspec
from msgspec.structs import replace

from faultbox.leaks import clock, dns, files, network, rand
from faultbox.leaks.detector import Detector, Finding, Scope
from faultbox.leaks.sites import site_of
from faultbox.model.determinism import Category, Telemetry
from faultbox.model.observations import ClockRead, EntropyDraw, Observation
from faultbox.trace.log import EventLog

DETECTORS: dict[Category, Detector] = {
    Category.CLOCK: clock.detect,
    Category.RAND: rand.detect,
    Category.DNS: dns.detect,
    Category.NETWORK: network.detect,
    Category.FILES: files.detect,
}
# Past this many in one category, further leaks fold into one, so that memory stays bounded.
MOST_LEAKS = 500


class Leak(msgspec.Struct):
    service: str
    category: Category
    finding: Finding
    site: str
    allowed: bool
    seq: int = 0
    count: int = 0

    @property
    def tolerated(self) -> bool:
        return self.allowed or bool(self.finding.harmless)


class Ledger:
    """A `Witness`."""

    def __init__(self, scope: Scope, allowed: frozenset[Category], events: EventLog) -> None:
        self.service = scope.service.name
        self.telemetry = Telemetry()
        self.gaps: list[str] = []
        self._scope = scope
        self._allowed = allowed.union(scope.service.nondeterministic_ok)
        self._events = events
        self._lock = threading.Lock()
        self._leaks: dict[Category, dict[tuple[Finding, str], Leak]] = {c: {} for c in DETECTORS}

    @property
    def leaks(self) -> list[Leak]:
        return [leak for folded in self._leaks.values() for leak in folded.values()]

    def saw(self, observation: Observation, count: int = 1) -> None:
        with self._lock:
            self.telemetry.wall_clock_reads += count * isinstance(observation.activity, ClockRead)
            self.telemetry.entropy_draws += count * isinstance(observation.activity, EntropyDraw)
            for category, detect in DETECTORS.items():
                if finding := detect(observation, self._scope):
                    self._fold(category, finding, observation, count)

    def saw_monotonic_reads(self, count: int) -> None:
        with self._lock:
            self.telemetry.monotonic_clock_reads += count

    def missed(self, why: str) -> None:
        with self._lock:
            if why not in self.gaps:
                self.gaps.append(why)

    def _fold(self, category: Category, finding: Finding, seen: Observation, count: int) -> None:
        folded, site = self._leaks[category], site_of(seen.frames)
        if (finding, site) not in folded and len(folded) >= MOST_LEAKS:
            finding, site = replace(finding, detail="(others)"), ""
        if leak := folded.get((finding, site)):
            leak.count += count
            self._events.amend(leak.seq, {"count": str(leak.count)})
            return
        leak = Leak(self.service, category, finding, site, category in self._allowed, count=count)
        folded[finding, site] = leak
        fields = {
            "category": category.value,
            "syscall": seen.syscall,
            "pid": str(seen.pid),
            "detail": finding.detail,
            "count": str(count),
            "site": site,
            "tolerated": str(leak.tolerated).lower(),
            "why": finding.harmless or ("allowed" if leak.allowed else ""),
        }
        leak.seq = self._events.emit("unmediated_io", self.service, fields)
