"""faultbox diff"""


def diff(first: str, second: str) -> int:
    """Compare two runs, and show the first difference in each test. Exits with 2 if there is one.

    Args:
        first: A bundle, a trace.json, or a file from `faultbox test --normalize`.
        second: Another one, of any of these kinds.

    Example:
        faultbox diff expected.norm run-2026-04-22T15-03-11-42.fb
    """
    from pathlib import Path

    from faultbox.bundle.saved_runs import read_run
    from faultbox.model.results import ExitCode
    from faultbox.report.terminal import indented, printable, say
    from faultbox.trace.normalized import differences

    runs = read_run(Path(first)), read_run(Path(second))
    found = list(differences(*runs, printable(first), printable(second)))
    for test, difference in found:
        print(f"{printable(test)}:\n{indented(difference)}")
    if found:
        return ExitCode.FAILED
    count = len(runs[0])
    say(f"No difference in {count} test{'' if count == 1 else 's'}.")
    return ExitCode.PASSED
