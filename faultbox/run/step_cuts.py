"""Power cuts between a test's steps, when all that a service has acknowledged must be durable."""

import msgspec

from faultbox.faults.choices import ChoiceRecord
from faultbox.faults.firing import fires
from faultbox.model.results import FaultReport
from faultbox.model.rules import PowerCut
from faultbox.run.outages import Outages

AFTER_STEP = "after step"


class StepCut(msgspec.Struct):
    """A `Trigger`, whose matches are the steps that have ended."""

    service: str
    # Zero never fires, and only counts.
    nth: int
    label: str
    probability: float = 1.0
    after: int = 0
    _steps: int = 0
    _last_with_data: int = 0
    _hits: int = 0

    def step_ended(self, outages: Outages, choices: ChoiceRecord) -> None:
        self._steps += 1
        if not outages.is_running(self.service):
            return
        if outages.target(self.service).holds_data():
            self._last_with_data = self._steps
        if fires(self, self._steps, choices, f"{self.service} {PowerCut.kind} @{AFTER_STEP}"):
            self._hits += 1
            outages.cut_power(self.service)

    def report(self) -> FaultReport:
        """Its matches end at the last step after which there was data to lose."""
        kind, matched = PowerCut.kind, max(self._last_with_data, self._hits * self.nth)
        rule = f"{kind} {AFTER_STEP} {self.nth}"
        return FaultReport(
            self.service, AFTER_STEP, kind, "", self.label, rule, matched, self._hits
        )
