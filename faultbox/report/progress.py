"""Each test's result, in words and on the terminal."""

import re
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from faultbox.model.errors import Code
from faultbox.model.results import Diagnostic, FaultReport, Outcome, TestResult
from faultbox.report.terminal import Colour, indented, paint, printable, say

_HEADINGS: dict[Outcome, tuple[str, Colour]] = {
    Outcome.PASSED: ("PASS", "green"),
    Outcome.FAULT_BYPASSED: ("BYPASSED", "yellow"),
    Outcome.FAILED: ("FAIL", "red"),
    Outcome.ERRORED: ("ERROR", "red"),
    Outcome.INCONCLUSIVE: ("INCONCLUSIVE", "yellow"),
    Outcome.HALTED: ("HALTED", "dim"),
}
# These are about the spec or its services, so each test would repeat them.
_SAID_ONCE = (Code.DETERMINISM_LEAK, Code.DETECTION_INCOMPLETE, Code.SPEC_LINT)
_COUNT = re.compile(r" \(\d+ times\)")


class Progress:
    def __init__(self) -> None:
        # A cause that stops every test is spelled out once.
        self._errors_shown: dict[tuple[Code, str], str] = {}
        self._warnings_shown: set[str] = set()

    def show(self, test: TestResult, mask: Callable[[str], str]) -> None:
        heading, colour = _heading(test.verdict.outcome)
        name = printable(test.name)
        say(f"--- {paint(heading, colour)}: {name} ({test.duration_ms}ms, seed={test.seed}) ---")
        lines = list(details(replace(test, diagnostics=[*filter(self._is_news, test.diagnostics)])))
        if cause := _cause(test):
            first = self._errors_shown.setdefault((cause.code, cause.message), test.name)
            if first != test.name:
                lines[0] = f"the same error as {first}"
        for text in lines:
            say(indented(mask(text)))

    def _is_news(self, diagnostic: Diagnostic) -> bool:
        if diagnostic.level != "warning" or diagnostic.code not in _SAID_ONCE:
            return True
        text = _COUNT.sub("", describe(diagnostic))
        is_news = text not in self._warnings_shown
        self._warnings_shown.add(text)
        return is_news


def _heading(outcome: Outcome) -> tuple[str, Colour]:
    return _HEADINGS.get(outcome, _HEADINGS[outcome.counts_as])


def heading_of(test: TestResult) -> str:
    return _heading(test.verdict.outcome)[0]


def _cause(test: TestResult) -> Diagnostic | None:
    return next((each for each in test.diagnostics if each.level == "error"), None)


def details(test: TestResult) -> Iterator[str]:
    """All there is to say about a test, the cause first. Not yet masked or printable."""
    verdict = test.verdict
    where = f"{verdict.location}: " if verdict.location else ""
    if cause := _cause(test):
        yield describe(cause, where)
    elif verdict.reason:
        yield where + verdict.reason
    if (failed := verdict.assertion) and failed.actual and failed.actual not in verdict.reason:
        yield f"expected {failed.expected}, got {failed.actual}"
    if verdict.outcome.counts_as is not Outcome.PASSED:
        yield from (describe_fault(fault) for fault in test.faults if fault.hits)
    yield from (describe(each) for each in test.diagnostics if each is not cause)


def describe(diagnostic: Diagnostic, where: str = "") -> str:
    head = f"{diagnostic.level}: [{diagnostic.code}] {where}{diagnostic.message}"
    return "\n  ".join([head, *diagnostic.suggestion.splitlines()])


def describe_fault(fault: FaultReport) -> str:
    label = f' "{fault.label}"' if fault.label else ""
    return f"fault{label}: {fault.service} {fault.rule} hit {fault.hits} of {fault.matched} calls"
