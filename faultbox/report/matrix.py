"""The grid of each fault matrix: scenarios down, faults across."""

from collections.abc import Iterable

from faultbox.model.errors import Location
from faultbox.model.results import Outcome, TestResult
from faultbox.report.terminal import indented, printable, say

# Worst first: a cell with several leaves shows the worst of them.
_WORDS = {
    Outcome.ERRORED: "ERROR",
    Outcome.FAILED: "FAIL",
    Outcome.EXPECTATION_VIOLATED: "FAIL",
    Outcome.STRICT_DETERMINISM_VIOLATION: "FAIL",
    Outcome.INCONCLUSIVE: "INCONCLUSIVE",
    Outcome.FAULT_BYPASSED: "BYPASSED",
    Outcome.PASSED: "PASS",
    Outcome.HALTED: "HALTED",
}


def show_grids(tests: Iterable[TestResult]) -> None:
    matrices: dict[Location | None, dict[tuple[str, str], list[Outcome]]] = {}
    for test in tests:
        if cell := test.cell:
            cells = matrices.setdefault(cell.matrix, {})
            cells.setdefault((cell.scenario, cell.fault), []).append(test.verdict.outcome)
    for location, cells in matrices.items():
        say(f"\nFault matrix at {printable(str(location))}")
        say(indented(_grid(cells)))


def _grid(outcomes: dict[tuple[str, str], list[Outcome]]) -> str:
    from tabulate import tabulate

    scenarios, faults = (sorted(set(names)) for names in zip(*outcomes, strict=True))
    rows = [[row, *(_word(outcomes.get((row, each), [])) for each in faults)] for row in scenarios]
    return tabulate(rows, ["scenario", *faults], disable_numparse=True)


def _word(outcomes: list[Outcome]) -> str:
    if not outcomes:
        return "-"
    worst = next(word for outcome, word in _WORDS.items() if outcome in outcomes)
    alike = sum(_WORDS[outcome] == worst for outcome in outcomes)
    return f"{worst} {alike}/{len(outcomes)}" if len(outcomes) > 1 else worst
