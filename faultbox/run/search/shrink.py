"""Delta debugging over a record of choices: takes back what a failure does not need."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from faultbox.faults.choices import CLOSED, EVERY_FAULT, EVERY_FIRING, INJECT
from faultbox.faults.schedule import EVENT, ORDER, WIDTH
from faultbox.model.leaves import LeafSplit
from faultbox.model.results import Choices, TestResult
from faultbox.run.runner import Job, Runner
from faultbox.run.search.budget import Budget
from faultbox.trace.log import discard

# How often the whole failure must come back in a row, and how often a smaller one.
CHECKS, _CONFIRMATIONS = 3, 2


class Change(NamedTuple):
    """A choice other than the simplest: a rule fired, or something went out of turn."""

    point: str
    occurrence: int

    @property
    def is_fault(self) -> bool:
        # A rule's point ends with the file or the caller.
        return " @" in self.point


class _OutOfBudget(Exception):  # noqa: N818 (the best so far stands)
    pass


class Shrink:
    def __init__(
        self, runner: Runner, job: Job, is_same: Callable[[TestResult], bool], budget: Budget
    ) -> None:
        # The smallest run so far that failed in the same way.
        self.best: TestResult | None = None
        # The last run that did not.
        self.other: TestResult | None = None
        self.came_back = 0
        self.runs = 0
        # Why the search ended early, if it did.
        self.stopped = ""
        self._runner = runner
        self._job = job
        self._is_same = is_same
        self._budget = budget
        self._rejected: set[frozenset[Change]] = set()

    def steps(self) -> Iterator[list[Change]]:
        """The failure's changes, then each smaller set. Nothing, if it is not reliable."""
        try:
            for _ in range(CHECKS):
                if result := self._try(self._first_choices()):
                    self._keep(result)
                    self.came_back += 1
            if self.came_back == CHECKS:
                yield self.changes
                yield from self._reduce()
        except _OutOfBudget as why:
            self.stopped = str(why)

    @property
    def changes(self) -> list[Change]:
        return [
            Change(point, occurrence)
            for point, made in (self.best.choices if self.best else {}).items()
            for occurrence, choice in enumerate(made)
            if choice and point not in (WIDTH, EVENT)
        ]

    def _first_choices(self) -> Choices:
        choices = self._job.choices
        # A closed record would take back whatever it does not list.
        return choices if CLOSED in choices else choices | {EVERY_FIRING: [], EVERY_FAULT: []}

    def _reduce(self) -> Iterator[list[Change]]:
        parts, has_retried = 1, False
        while changes := self.changes:
            parts = min(parts, len(changes))
            if any(map(self._suffices, _candidates(changes, parts))):
                yield self.changes
                parts = max(parts - 1, 2) if 2 * len(self.changes) > len(changes) else 2
            elif parts < len(changes):
                parts *= 2
            elif has_retried or not any(change.point == ORDER for change in changes):
                return
            else:
                # Past a changed pick, events go by their arrival, so a run may have passed by luck.
                has_retried = True
                self._rejected.clear()

    def _suffices(self, kept: frozenset[Change]) -> bool:
        assert self.best
        if kept in self._rejected:
            return False
        choices, result = _only(self.best.choices, kept), None
        for _ in range(_CONFIRMATIONS):
            _discard(result)
            if not (result := self._try(choices)):
                self._rejected.add(kept)
                return False
            choices = result.choices
        self._keep(result)
        return True

    def _try(self, choices: Choices) -> TestResult | None:
        if why := self._budget.spent(self._runner):
            raise _OutOfBudget(why)
        self.runs += 1
        try:
            result = self._runner.run(replace(self._job, choices=choices))
        except LeafSplit:
            return None  # The failure never came to this choice.
        if self._runner.interrupts.received:
            raise _OutOfBudget(self._budget.spent(self._runner))
        if self._is_same(result):
            return result
        _discard(self.other)
        self.other = result
        return None

    def _keep(self, result: TestResult | None) -> None:
        _discard(self.best)
        self.best = result


def _candidates(changes: Sequence[Change], parts: int) -> Iterator[frozenset[Change]]:
    """Each part alone while they are few, then all but each part."""
    bounds = [len(changes) * part // parts for part in range(parts + 1)]
    pieces = [frozenset(changes[start:end]) for start, end in pairwise(bounds)]
    if 2 <= parts <= 4:
        yield from pieces
    yield from (frozenset(changes) - piece for piece in pieces)


def _only(made: Choices, kept: frozenset[Change]) -> Choices:
    choices: Choices = {CLOSED: []}
    for point, values in made.items():
        is_kept = values or point == EVERY_FAULT or point.startswith(INJECT)
        if is_kept and point not in (WIDTH, EVENT):
            choices[point] = [value * ((point, at) in kept) for at, value in enumerate(values)]
    if WIDTH in made:
        # Past a changed pick the widths are wrong, and a run would wait for them in vain.
        pairs = enumerate(zip(made[ORDER], choices[ORDER], strict=True))
        changed = next((at for at, (old, new) in pairs if old != new), len(made[WIDTH]))
        choices[WIDTH] = made[WIDTH][: changed + 1]
        choices[EVENT] = made[EVENT][:changed]
    return choices


def _discard(result: TestResult | None) -> None:
    if result:
        discard(result)
