"""One test's life: start the services, run the body, stop them, and gather the result."""

import contextlib
import logging
import time
from collections.abc import Iterator

from faultbox.linux.files import remove_tree
from faultbox.model.callback import Callback
from faultbox.model.errors import FaultboxError, LaunchError
from faultbox.model.leaves import Leaf
from faultbox.model.results import (
    Cell,
    Outcome,
    RunOptions,
    SyscallSummary,
    TestEnded,
    TestResult,
    Verdict,
)
from faultbox.model.suite import TestCase
from faultbox.run.callbacks import Callbacks
from faultbox.run.conclusion import Conclusion, without_folders
from faultbox.run.detection import Leaks
from faultbox.run.ending import Ending
from faultbox.run.live import LiveTest
from faultbox.run.search.injection import arm_injected
from faultbox.run.stack import Stack
from faultbox.spec import Evaluation, Spec
from faultbox.targets.base import Surroundings, Target

_log = logging.getLogger(__name__)


class Attempt:
    def __init__(
        self,
        spec: Spec,
        options: RunOptions,
        surroundings: Surroundings,
        ending: Ending,
        leaks: Leaks,
        kept: dict[str, Target],
        leaf: Leaf,
    ) -> None:
        self._leaf = leaf
        self._leaks = leaks
        self._spec = spec
        self._options = options
        self._surroundings = surroundings
        self._ending = ending
        self._stack = Stack(surroundings, ending, kept)
        self._live = LiveTest(self._stack, surroundings, ending, leaf)
        self._verdict = Verdict(Outcome.PASSED)
        self._doubts: list[str] = []
        self._summaries: dict[str, SyscallSummary] = {}

    def run(self, test: TestCase) -> TestResult:
        """Raises FilterTooNarrow, after cleaning up, if the test must start again."""
        began = time.monotonic_ns()
        evaluation = self._spec.evaluate(self._live, test)
        try:
            with self._judging(), contextlib.closing(evaluation):
                self._ending.wait(timeout=0)
                self._start_and_run(evaluation, test)
            with self._judging():
                self._wind_down()
        finally:
            if self._surroundings.gate:
                self._surroundings.gate.open_for_good()
            self._live.outages.end()
            self._stack.stop()
            self._live.proxying.end()
            remove_tree(self._surroundings.data)
            with self._judging():
                self._surroundings.events.close()
        self._verdict = evaluation.as_expected(self._verdict, test)
        result = self._result(test, (time.monotonic_ns() - began) // 1_000_000)
        result.cell = Cell(*test.cell, test.location) if test.cell else None
        return result

    @contextlib.contextmanager
    def _judging(self) -> Iterator[None]:
        try:
            yield
        except TestEnded as end:
            self._verdict = end.verdict
        except FaultboxError as error:
            _log.debug("the test errored", exc_info=True)
            self._ending.fail(error)

    def _start_and_run(self, evaluation: Evaluation, test: TestCase) -> None:
        self._stack.start(
            lambda callback: self._prepare(evaluation, callback, test.timeout),
            Callbacks(evaluation, self._ending, test.timeout),
        )
        self._live.steps_taken = self._live.assertions = 0
        arm_injected(self._live, self._spec.suite, self._surroundings.choices)
        with self._ending.within(test.timeout):
            self._run_body(evaluation, test)

    def _run_body(self, evaluation: Evaluation, test: TestCase) -> None:
        """Only now are all choices known, so an assumption overrules even a failure."""
        try:
            evaluation.call(test.body)
        except TestEnded as end:
            try:
                evaluation.check_assumptions(test)
            except TestEnded as pruning:
                raise (pruning if pruning.verdict.outcome is Outcome.HALTED else end) from None
            raise
        evaluation.check_assumptions(test)

    def _prepare(self, evaluation: Evaluation, callback: Callback, timeout: float) -> None:
        try:
            with self._ending.within(timeout):
                evaluation.call(callback)
        except TestEnded as end:
            if not end.verdict.outcome.is_failure:
                raise
            message = f"seeding or resetting a service failed: {end.verdict.reason}"
            raise LaunchError(message, location=end.verdict.location) from None

    def _wind_down(self) -> None:
        self._live.outages.end()
        if (recovery := self._live.outages.recovery) and self._verdict.outcome is Outcome.PASSED:
            recovery.result()
        self._stack.end_test()
        self._stack.settle()
        self._live.disarm_all()
        self._doubts += self._live.proxying.doubts
        self._doubts += filter(None, (target.doubt() for target in self._stack.ready))
        for target in self._stack.ready:
            if target.injector and (summary := target.injector.summary()).total:
                self._summaries[target.service.name] = summary

    def _result(self, test: TestCase, duration_ms: int) -> TestResult:
        around, live = self._surroundings, self._live
        conclusion = Conclusion(
            test,
            live,
            self._stack.ready,
            self._leaks.judge(),
            self._ending.error,
            self._doubts,
            self._options.require_faults,
        )
        verdict = conclusion.verdict(self._verdict)
        return TestResult(
            name=self._leaf.name,
            seed=around.choices.seed,
            verdict=without_folders(verdict, around),
            duration_ms=duration_ms,
            events_path=around.events.path,
            assertions=live.assertions,
            logs=[log for target in self._stack.started for log in target.save_logs()],
            faults=[*live.windows.reports(), *(cut.report() for cut in live.step_cuts)],
            syscall_summary=self._summaries,
            diagnostics=list(conclusion.diagnostics(verdict)),
            choices=around.choices.made,
            stepped=dict(live.stepped),
            telemetry=self._leaks.telemetry(),
        )
