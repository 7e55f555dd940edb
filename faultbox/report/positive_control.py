"""Finds interfaces on which every step failed: a test that expects errors proves nothing there."""

from faultbox.model.errors import Code
from faultbox.model.leaves import Leaf
from faultbox.model.results import Diagnostic, RunResult, TestResult
from faultbox.model.suite import Suite

_SUGGESTION = (
    "A wrong path, port or password would look the same as the fault.\n"
    "Add a test in which a step succeeds without one."
)


class PositiveControls:
    def __init__(self) -> None:
        self._proven: set[tuple[str, str]] = set()

    def observe(self, result: TestResult) -> None:
        self._proven |= {interface for interface, worked in result.stepped.items() if worked}

    def diagnose(self, run: RunResult, suite: Suite) -> None:
        """Says nothing about part of a suite, since the control may be in the rest."""
        ran = {Leaf.named(test.name).test for test in run.tests}
        if run.shard or any(test.name not in ran for test in suite.tests):
            return
        for position, test in enumerate(run.tests):
            for service, interface in sorted(test.stepped.keys() - self._proven):
                message = f"no test saw a step on {service}.{interface} succeed"
                test.diagnostics.append(
                    Diagnostic("warning", Code.NO_POSITIVE_CONTROL, message, _SUGGESTION, service)
                )
                run.tests[position] = test
