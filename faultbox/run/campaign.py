"""All the runs that one leaf takes: its splits, its seeds and its schedules."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Literal

import msgspec
from msgspec.structs import replace

from faultbox.faults.choices import UNSHUFFLED, derive_seed
from faultbox.faults.schedule import ORDER, WIDTH
from faultbox.model.errors import Code
from faultbox.model.leaves import MOST_LEAVES, Leaf, LeafSplit
from faultbox.model.results import Choices, Diagnostic, Outcome, TestResult
from faultbox.model.suite import Suite
from faultbox.run.planning import too_many_leaves
from faultbox.run.runner import Job, Runner
from faultbox.trace.log import discard, read_events

_DEFAULT_RUNS = {None: 1, "all": 1000, "sample": 100}


class Campaign(msgspec.Struct, frozen=True):
    # None for the default of `explore`.
    runs: int | None = None
    explore: Literal["all", "sample"] | None = None

    def results(
        self, runner: Runner, job: Job, on_passing_run: Callable[[TestResult], None]
    ) -> Iterator[TestResult]:
        """One for each leaf: its first run that did not pass, or else its last."""
        pending, found = [job], 1
        while pending:
            current = pending.pop()
            try:
                yield self._repeat(runner, current, on_passing_run)
            except LeafSplit as split:
                children = current.leaf.children(split.choice, split.labels)
                if (found := found + len(children) - 1) > MOST_LEAVES:
                    raise too_many_leaves(job.test) from None
                suite = runner.spec.suite
                pending += [job_for(suite, each, job.run_seed) for each in reversed(children)]

    def _repeat(
        self, runner: Runner, job: Job, on_passing_run: Callable[[TestResult], None]
    ) -> TestResult:
        bound, schedules = self.runs or _DEFAULT_RUNS[self.explore], set()
        following: Job | None = (
            replace(job, choices={UNSHUFFLED: []}) if self.explore == "all" else job
        )
        runs = 0
        while following:
            result, runs = runner.run(following), runs + 1
            if self.explore:
                schedules.add(_schedule_of(result))
            passed = result.verdict.outcome.counts_as is Outcome.PASSED
            untried = self._next(runner.spec.suite, job, result, runs)
            following = untried if passed and runs < bound else None
            if following:
                on_passing_run(result)
                discard(result)
        result.runs = runs
        if self.explore:
            exhausted = self.explore == "all" and not untried
            result.diagnostics.append(_explored(runs, schedules, exhausted))
            result.schedules = len(schedules)
        return result

    def _next(self, suite: Suite, job: Job, last: TestResult, runs: int) -> Job | None:
        if self.explore and ORDER not in last.choices:
            return None
        if self.explore != "all":
            return job_for(suite, job.leaf, (job.run_seed + runs) % 2**64)
        choices = _next_schedule(last.choices)
        return replace(job, choices=choices) if choices else None


def job_for(suite: Suite, leaf: Leaf, run_seed: int) -> Job:
    test = suite.tests[bisect_left(suite.tests, leaf.test, key=lambda each: each.name)]
    seed = derive_seed(run_seed, leaf.name) if leaf.picks else run_seed
    return Job(test, seed, {}, leaf.picks, leaf.pruned, run_seed, leaf.unplanned)


def _next_schedule(made: Choices) -> Choices | None:
    """Depth first: changes the last release that has an alternative left."""
    order, widths = made[ORDER], made[WIDTH]
    for depth in reversed(range(len(order))):
        if order[depth] + 1 < widths[depth]:
            return {
                ORDER: [*order[:depth], order[depth] + 1],
                WIDTH: widths[: depth + 1],
                UNSHUFFLED: [],
            }
    return None


def _schedule_of(result: TestResult) -> int:
    released = (event for event in read_events(result.events_path) if event.type == "schedule")
    return hash(tuple((event.service, event.fields["event"]) for event in released))


def _explored(runs: int, schedules: set[int], exhausted: bool) -> Diagnostic:
    if schedules == {hash(())}:
        hint = "Only what happens inside parallel(), with two or more branches, can be reordered."
        return Diagnostic("warning", Code.EXPLORED, "there was nothing to reorder", hint)
    rest = ", and no other is left" if exhausted else ""
    message = f"{len(schedules)} distinct schedule(s) seen in {runs} run(s){rest}"
    return Diagnostic("info", Code.EXPLORED, message)
