"""What one faulted run of a sweep comes to."""

from enum import StrEnum

import msgspec

from faultbox.model.errors import Code
from faultbox.model.results import Outcome, TestResult
from faultbox.run.outages import NOT_BACK
from faultbox.run.search.injection import LABEL, Injection
from faultbox.trace.log import read_events

_PLAIN_ASSERTIONS = ("assert_true", "assert_eq", "fail")


class Kind(StrEnum):
    CRASH = "crash"
    HANG = "hang"
    PROPERTY = "broken property"
    ASSERTION = "failed assertion"
    ERROR = "error in the test"
    SURVIVED = "survived"
    MISSED = "did not land"
    UNDECIDED = "no verdict"

    @property
    def is_finding(self) -> bool:
        return self not in (Kind.SURVIVED, Kind.MISSED, Kind.UNDECIDED)


class Trial(msgspec.Struct, frozen=True):
    fault: Injection
    result: TestResult
    kind: Kind
    cause: str

    @property
    def group(self) -> tuple[Kind, str]:
        """Trials that fail on one line are one finding, whatever values their messages quote."""
        location = self.result.verdict.location
        return self.kind, str(location) if location and self.kind is not Kind.CRASH else self.cause


def judge(fault: Injection, result: TestResult, baseline: TestResult) -> Trial:
    verdict = result.verdict
    cause = f"{verdict.location}: {verdict.reason}" if verdict.location else verdict.reason
    if verdict.outcome is Outcome.ERRORED and any(it.level == "error" for it in result.diagnostics):
        # Faultbox itself could not start or hold a service.
        return Trial(fault, result, Kind.UNDECIDED, cause)
    if not any(report.hits for report in result.faults if report.label == LABEL):
        return Trial(fault, result, Kind.MISSED, cause)
    if verdict.reason.startswith("service ") and NOT_BACK in verdict.reason:
        return Trial(fault, result, Kind.CRASH, verdict.reason.splitlines()[0])
    if crashes := sorted(_crashes(result) - _crashes(baseline)):
        return Trial(fault, result, Kind.CRASH, "; ".join(crashes))
    return Trial(fault, result, _kind(result, baseline), cause)


def _kind(result: TestResult, baseline: TestResult) -> Kind:
    verdict = result.verdict
    if verdict.failure_type == "timeout":
        return Kind.HANG
    if not verdict.outcome.is_failure:
        return Kind.SURVIVED if verdict.outcome.counts_as is Outcome.PASSED else Kind.UNDECIDED
    if _unanswered_steps(result) > _unanswered_steps(baseline):
        return Kind.HANG
    if verdict.outcome is Outcome.ERRORED:
        return Kind.ERROR
    failed = verdict.assertion
    # Inside a monitor, an assertion's reason begins with the monitor's name.
    is_plain = failed and failed.func in _PLAIN_ASSERTIONS and failed.message == verdict.reason
    if is_plain or verdict.outcome is Outcome.EXPECTATION_VIOLATED:
        return Kind.ASSERTION
    return Kind.PROPERTY


def _crashes(result: TestResult) -> set[str]:
    return {each.message for each in result.diagnostics if each.code is Code.SERVICE_CRASHED}


def _unanswered_steps(result: TestResult) -> int:
    return sum(
        event.type == "step_recv" and event.fields.get("error", "").startswith("timeout:")
        for event in read_events(result.events_path)
    )
