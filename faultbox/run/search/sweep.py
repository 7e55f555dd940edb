"""Runs passing tests again, once for each fault that could land in them."""

from collections import Counter
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from faultbox.model.leaves import LeafSplit
from faultbox.model.results import Outcome, TestResult
from faultbox.run.runner import Job, Runner
from faultbox.run.search.budget import Budget
from faultbox.run.search.findings import Kind, Trial, judge
from faultbox.run.search.injection import Injection
from faultbox.run.search.points import Site, in_turn, sites_of, watching


class Baseline(msgspec.Struct, frozen=True):
    job: Job
    result: TestResult
    sites: list[Site]


class Sweep:
    def __init__(self, runner: Runner, budget: Budget, crash: bool = False) -> None:
        """With `crash`, the faults are power cuts."""
        self.baselines: list[Baseline] = []
        self.trials: list[Trial] = []
        # Why faults were left out, if any were.
        self.stopped = ""
        self._runner = runner
        self._budget = budget
        self._crash = crash
        self._tried: Counter[tuple[str, Site]] = Counter()

    def survey(self, job: Job) -> Iterator[Baseline]:
        """One for each of the job's leaves. Only those that pass are swept."""
        suite = self._runner.spec.suite
        for leaf, result in self._run(replace(job, choices=watching(suite, self._crash))):
            passed = result.verdict.outcome.counts_as is Outcome.PASSED
            sites = sites_of(suite, result, self._crash) if passed else []
            baseline = Baseline(leaf, result, sites)
            self.baselines.append(baseline)
            yield baseline

    def run(self) -> Iterator[Trial]:
        queues = [_queue(each, site) for each in self.baselines for site in each.sites]
        for number, (baseline, site, fault) in enumerate(in_turn(queues), 1):
            if why := self._budget.spent(self._runner, number - 1):
                self.stopped = why
                return
            for _, result in self._run(_faulted(baseline.job, number, fault)):
                if self._runner.interrupts.received:
                    self.stopped = self._budget.spent(self._runner)
                    return
                self.trials.append(judge(fault, result, baseline.result))
                yield self.trials[-1]
            self._tried[baseline.result.name, site] += 1

    def findings(self) -> list[list[Trial]]:
        groups: dict[tuple[Kind, str], list[Trial]] = {}
        for trial in self.trials:
            if trial.kind.is_finding:
                groups.setdefault(trial.group, []).append(trial)
        return sorted(groups.values(), key=lambda group: list(Kind).index(group[0].kind))

    def left_out(self) -> list[tuple[str, Site, int]]:
        """For each leaf and site, how many faults were not tried."""
        return [
            (each.result.name, site, left)
            for each in self.baselines
            for site in each.sites
            if (left := site.size - self._tried[each.result.name, site])
        ]

    def _run(self, job: Job) -> Iterator[tuple[Job, TestResult]]:
        """A fault can lead the test to a choice that it had not met before."""
        try:
            yield job, self._runner.run(job)
        except LeafSplit as split:
            for child in job.leaf.children(split.choice, split.labels):
                yield from self._run(replace(job, picks=child.picks))


def _queue(baseline: Baseline, site: Site) -> Iterator[tuple[Baseline, Site, Injection]]:
    return ((baseline, site, fault) for fault in site.faults())


def _faulted(job: Job, number: int, fault: Injection) -> Job:
    choice = "fault"
    while choice in dict(job.picks):
        choice += "_"
    return replace(job, choices=fault.choices, picks=(*job.picks, (choice, str(number))))
