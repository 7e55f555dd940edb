"""One test's life: start the services, run the body, stop them, and give a verdict."""

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import astuple, replace

from faultbox.linux.files import remove_tree
from faultbox.model.callback import Callback
from faultbox.model.errors import Code, FaultboxError, LaunchError
from faultbox.model.leaves import Leaf
from faultbox.model.results import (
    Assertion,
    Cell,
    Diagnostic,
    Outcome,
    RunOptions,
    SyscallSummary,
    TestEnded,
    TestResult,
    Verdict,
)
from faultbox.model.services import DATA_DIR_PLACEHOLDER
from faultbox.model.suite import TestCase
from faultbox.run.callbacks import Callbacks
from faultbox.run.detection import Leaks
from faultbox.run.ending import Ending, diagnostic_of, errored
from faultbox.run.live import LiveTest
from faultbox.run.search.injection import arm_injected
from faultbox.run.stack import Stack, last_words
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
        judgement = self._leaks.judge()
        verdict = self._unless_bypassed(test, judgement.applied_to(self._final_verdict()))
        return TestResult(
            name=self._leaf.name,
            seed=around.choices.seed,
            verdict=self._without_folders(verdict),
            duration_ms=duration_ms,
            events_path=around.events.path,
            assertions=live.assertions,
            logs=[log for target in self._stack.started for log in target.save_logs()],
            faults=[*live.windows.reports(), *(cut.report() for cut in live.step_cuts)],
            syscall_summary=self._summaries,
            diagnostics=[*self._diagnostics(verdict), *judgement.diagnostics(verdict)],
            choices=around.choices.made,
            stepped=dict(live.stepped),
            telemetry=self._leaks.telemetry(),
        )

    def _final_verdict(self) -> Verdict:
        if self._ending.error:
            return errored(self._ending.error)
        if self._verdict.outcome is Outcome.PASSED and (unmet := self._live.picker.unmet):
            reason = f'--test names the choice "{unmet[0]}", which the test never came to'
            return Verdict(Outcome.ERRORED, reason, "error")
        if self._verdict.outcome is Outcome.PASSED and self._doubts:
            return Verdict(Outcome.INCONCLUSIVE, self._doubts[0], "error")
        if self._verdict.outcome is Outcome.PASSED and self._options.require_faults:
            for location, idle in self._live.windows.idle_rules():
                reason = f"{idle.message}, and --require-faults is on"
                return Verdict(Outcome.FAILED, reason, "assertion", location)
        return self._verdict

    def _unless_bypassed(self, test: TestCase, verdict: Verdict) -> Verdict:
        if verdict.outcome is Outcome.PASSED and test.require_faults_fire:
            for location, idle in self._live.windows.idle_rules():
                return Verdict(Outcome.FAULT_BYPASSED, idle.message, location=location)
        return verdict

    def _diagnostics(self, verdict: Verdict) -> Iterator[Diagnostic]:
        if self._ending.error:
            yield diagnostic_of(self._ending.error)
        for target in self._stack.ready:
            name, crashed = target.service.name, target.crashed
            if not crashed.done() or crashed.exception():
                continue
            if crashed.result().status or target.service.interfaces:
                message = f'service "{name}" {crashed.result()} during the test'
                lines = last_words(target).lstrip()
                yield Diagnostic("warning", Code.SERVICE_CRASHED, message, lines, name)
        yield from (idle for _, idle in self._live.windows.idle_rules())
        yield from self._live.diagnostics
        for doubt in self._live.proxying.doubts:
            if doubt != verdict.reason:
                yield Diagnostic("warning", Code.RULE_BYPASSED, doubt)
        if verdict.outcome is Outcome.PASSED and not self._live.assertions:
            yield Diagnostic(
                "warning",
                Code.TEST_NO_ASSERTIONS,
                "the test asserts nothing",
                "Check a result with assert_eq, assert_true or assert_eventually.",
            )

    def _without_folders(self, verdict: Verdict) -> Verdict:
        """Data folders are new in each run, and a failure must read the same in all of them."""
        around = self._surroundings
        folders = [str(around.data_of(each)) for each in around.suite.services.values()]

        def portable(text: str) -> str:
            for folder in sorted(folders, key=len, reverse=True):
                text = text.replace(folder, DATA_DIR_PLACEHOLDER)
            return text

        failed = verdict.assertion
        if failed:
            failed = Assertion(*map(portable, astuple(failed)))
        return replace(verdict, reason=portable(verdict.reason), assertion=failed)
