"""A shrink on the terminal."""

from collections.abc import Callable, Iterator, Sequence

from faultbox.faults.choices import EVERY_FAULT
from faultbox.faults.schedule import ORDER
from faultbox.model.results import TestResult
from faultbox.report.progress import Progress
from faultbox.report.terminal import indented, printable, say
from faultbox.run.search.shrink import CHECKS, Change, Shrink
from faultbox.trace.log import read_events


def follow(name: str, search: Shrink, mask: Callable[[str], str]) -> TestResult | None:
    """Runs the search and prints it. Returns the smallest failure, unless it is unreliable."""
    say(f"Shrinking {printable(name)}")
    sizes = []
    for changes in search.steps():
        sizes.append(_size(changes))
        say(f"  fails with {sizes[-1]}")
    if not sizes or not search.best:
        say(f"Not shrunk: {_why_not(search)}\n")
        if search.other:
            Progress().show(search.other, mask)
        return None
    Progress().show(search.best, mask)
    say(f"\nShrunk from {sizes[0]} to {sizes[-1]} in {search.runs} runs")
    for line in _what_is_left(search.best, search.changes):
        say(indented(mask(line)))
    if search.stopped:
        say(f"This is the best so far, and may not be the smallest: {search.stopped}")
    say()
    return search.best


def _why_not(search: Shrink) -> str:
    if search.stopped:
        return f"{search.stopped} before the failure had come back {CHECKS} times"
    problem = "is too flaky to shrink" if search.came_back else "does not reproduce here"
    return f"the failure {problem}: it came back in {search.came_back} of {CHECKS} runs"


def _size(changes: Sequence[Change]) -> str:
    faults = sum(change.is_fault for change in changes)
    others = len(changes) - faults
    return f"{faults} fault(s)" + f" and {others} reordering(s)" * bool(others)


def _what_is_left(best: TestResult, changes: Sequence[Change]) -> Iterator[str]:
    released = [
        f" ({event.service}: {event.fields['event']})"
        for event in read_events(best.events_path)
        if event.type == "schedule"
    ]
    for change in changes:
        point, at = change
        what = "".join(released[at : at + 1]) if point == ORDER else ""
        yield f"{'fault' if change.is_fault else 'reordering'}: {point} #{at + 1}{what}"
    # An earlier shrink may have closed the record without them.
    for fault in best.faults if EVERY_FAULT not in best.choices else ():
        if fault.hits and (fault.action == "partition" or " pattern=" in fault.rule):
            yield f"fixed by the test: {fault.service} {fault.rule}"
