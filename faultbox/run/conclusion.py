"""What a finished test comes to: what can overrule its body's verdict, and its diagnostics."""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import astuple, replace

from faultbox.leaks.judgement import Judgement
from faultbox.model.errors import Code, FaultboxError
from faultbox.model.results import Assertion, Diagnostic, Outcome, Verdict
from faultbox.model.services import DATA_DIR_PLACEHOLDER
from faultbox.model.suite import TestCase
from faultbox.run.ending import diagnostic_of, errored
from faultbox.run.live import LiveTest
from faultbox.run.stack import last_words
from faultbox.targets.base import Surroundings, Target


class Conclusion(msgspec.Struct, frozen=True):
    test: TestCase
    live: LiveTest
    # The services that became ready.
    targets: Sequence[Target]
    leaks: Judgement
    # A failure of Faultbox itself.
    error: FaultboxError | None
    # Reasons why the test cannot pass.
    doubts: Sequence[str]
    require_faults: bool

    def verdict(self, of_body: Verdict) -> Verdict:
        verdict = errored(self.error) if self.error else of_body
        if verdict.outcome is Outcome.PASSED:
            verdict = self._objection() or verdict
        verdict = self.leaks.applied_to(verdict)
        if verdict.outcome is Outcome.PASSED and self.test.require_faults_fire:
            for location, idle in self.live.windows.idle_rules():
                return Verdict(Outcome.FAULT_BYPASSED, idle.message, location=location)
        return verdict

    def diagnostics(self, verdict: Verdict) -> Iterator[Diagnostic]:
        if self.error:
            yield diagnostic_of(self.error)
        for target in self.targets:
            name, crashed = target.service.name, target.crashed
            if not crashed.done() or crashed.exception():
                continue
            if crashed.result().status or target.service.interfaces:
                message = f'service "{name}" {crashed.result()} during the test'
                lines = last_words(target).lstrip()
                yield Diagnostic("warning", Code.SERVICE_CRASHED, message, lines, name)
        yield from (idle for _, idle in self.live.windows.idle_rules())
        yield from self.live.diagnostics
        for doubt in self.live.proxying.doubts:
            if doubt != verdict.reason:
                yield Diagnostic("warning", Code.RULE_BYPASSED, doubt)
        if verdict.outcome is Outcome.PASSED and not self.live.assertions:
            yield Diagnostic(
                "warning",
                Code.TEST_NO_ASSERTIONS,
                "the test asserts nothing",
                "Check a result with assert_eq, assert_true or assert_eventually.",
            )
        yield from self.leaks.diagnostics(verdict)

    def _objection(self) -> Verdict | None:
        for choice in self.live.picker.unmet:
            reason = f'--test names the choice "{choice}", which the test never came to'
            return Verdict(Outcome.ERRORED, reason, "error")
        if self.doubts:
            return Verdict(Outcome.INCONCLUSIVE, self.doubts[0], "error")
        for location, idle in self.live.windows.idle_rules() if self.require_faults else ():
            reason = f"{idle.message}, and --require-faults is on"
            return Verdict(Outcome.FAILED, reason, "assertion", location)
        return None


def without_folders(verdict: Verdict, around: Surroundings) -> Verdict:
    """Data folders are new in each run, and a failure must read the same in all of them."""
    folders = [str(around.data_of(each)) for each in around.suite.services.values()]

    def portable(text: str) -> str:
        for folder in sorted(folders, key=len, reverse=True):
            text = text.replace(folder, DATA_DIR_PLACEHOLDER)
        return text

    failed = verdict.assertion
    if failed:
        failed = Assertion(*map(portable, astuple(failed)))
    return replace(verdict, reason=portable(verdict.reason), assertion=failed)
