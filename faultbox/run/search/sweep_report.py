"""A sweep on the terminal."""

from collections import Counter
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from faultbox.model.errors import Code
from faultbox.model.results import ExitCode, TestResult
from faultbox.run.search.findings import Kind, Trial
from faultbox.run.search.injection import LABEL
from faultbox.run.search.sweep import Baseline, Sweep

_OTHERS_SHOWN = 5


def without_watchers(result: TestResult) -> TestResult:
    """Rules that only watch never fire, which is no news."""
    return replace(
        result,
        faults=[each for each in result.faults if each.label != LABEL],
        diagnostics=[
            each
            for each in result.diagnostics
            if each.code is not Code.FAULT_NOT_FIRED or " probability=0%" not in each.message
        ],
    )


def points_lines(baseline: Baseline) -> Iterator[str]:
    points = sum(site.occurrences for site in baseline.sites)
    yield f"  {points} point(s), {sum(site.size for site in baseline.sites)} fault(s) to try"
    for site in baseline.sites:
        yield f"    {site.template.site} x{site.occurrences}: {', '.join(site.errors)}"


def trial_line(trial: Trial) -> str:
    return f"{trial.result.name}: {_fault(trial)}: {trial.kind}"


def summary_lines(sweep: Sweep, replay_command: Callable[[TestResult], str]) -> Iterator[str]:
    findings = sweep.findings()
    for number, (first, *others) in enumerate(findings, 1):
        yield f"\nFinding {number}, {first.kind}: {first.cause}"
        yield f"  Fault: {_fault(first)}"
        yield from (f"  Also: {_fault(it)} ({it.result.name})" for it in others[:_OTHERS_SHOWN])
        if len(others) > _OTHERS_SHOWN:
            yield f"  Also: {len(others) - _OTHERS_SHOWN} more"
        yield f"  Paste: {first.fault.starlark()}"
        yield f"  Replay: {replay_command(first.result)}"
    for kind in (Kind.MISSED, Kind.UNDECIDED):
        if trials := [each for each in sweep.trials if each.kind is kind]:
            yield f"\n{kind.capitalize()} ({len(trials)}): these say nothing about the services"
            for each in trials:
                yield f"  {each.result.name}: {_fault(each)}" + f": {each.cause}" * bool(each.cause)
    left_out = sweep.left_out()
    untried = sum(left for _, _, left in left_out)
    if left_out:
        yield f"\nLeft out ({untried}): {sweep.stopped}"
        for name, site, left in left_out:
            yield f"  {name}: {site.template.site}: {left} of {site.size}"
    kinds = Counter(each.kind for each in sweep.trials)
    counts = [
        f"{kinds[Kind.SURVIVED]} survived",
        f"{sum(map(len, findings))} failed",
        *(f"{kinds[kind]} {kind}" for kind in (Kind.MISSED, Kind.UNDECIDED) if kinds[kind]),
        *([f"{untried} left out"] if untried else []),
    ]
    yield f"\n{len(findings)} finding(s) in {len(sweep.trials)} run(s): {', '.join(counts)}"


def exit_code(sweep: Sweep, interrupted: bool) -> ExitCode:
    if sweep.findings():
        return ExitCode.FAILED
    survived = any(each.kind is Kind.SURVIVED for each in sweep.trials)
    # A run that did not pass, and whose fault is not to blame.
    doubted = any(each.cause for each in sweep.trials if each.kind is not Kind.SURVIVED)
    return ExitCode.PASSED if survived and not (doubted or interrupted) else ExitCode.INCONCLUSIVE


def _fault(trial: Trial) -> str:
    return f"{trial.fault.site} #{trial.fault.nth} {trial.fault.action}"
