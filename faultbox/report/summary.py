"""The end of a run on the terminal: totals, idle faults and replay lines."""

from collections import Counter
from collections.abc import Callable, Iterable

from faultbox.model.errors import Code
from faultbox.model.results import Outcome, RunResult, TestResult
from faultbox.report.matrix import show_grids
from faultbox.report.progress import describe
from faultbox.report.terminal import indented, paint, printable, say


def totals(outcomes: Iterable[Outcome]) -> str:
    counts = Counter(outcome.counts_as for outcome in outcomes)
    others = (Outcome.ERRORED, Outcome.INCONCLUSIVE, Outcome.HALTED)
    shown = (Outcome.PASSED, Outcome.FAILED, *filter(counts.get, others))
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in shown)


def show_summary(run: RunResult, replay_command: Callable[[TestResult], str]) -> None:
    show_grids(run.tests)
    say("\n" + paint(totals(run.outcomes), "bold"))
    found = (each for test in run.tests for each in test.diagnostics)
    for each in dict.fromkeys(each for each in found if each.code is Code.NO_POSITIVE_CONTROL):
        say("\n" + indented(describe(each), ""))
    bypassed = [test for test in run.tests if test.verdict.outcome is Outcome.FAULT_BYPASSED]
    if bypassed:
        say(f"\nFault bypassed ({len(bypassed)}): counted as passed, but a rule never fired")
        for test in bypassed:
            say(indented(test.name))
    idle = [(test, fault) for test in run.tests for fault in test.faults if not fault.matched]
    if idle:
        say(f"\nZero-traffic faults ({len(idle)}): rule installed, matched no syscalls")
        for test, fault in idle:
            say(indented(f"{test.name} — {fault.service}.{fault.syscall} ({fault.action})"))
        say("  Hint: the service may never make this call while the rule is armed.")
    worth_replaying = [
        test
        for test in run.tests
        if test.verdict.outcome.is_failure or test.verdict.failure_type == "timeout"
    ]
    if worth_replaying:
        say()
    for test in worth_replaying:
        say(f"Replay: {printable(replay_command(test))}")
