"""Runs a list of jobs, in turn or side by side. Either way the results come in the list's order."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

from faultbox.model.errors import UsageError
from faultbox.model.mocks import Mock
from faultbox.model.results import TestResult
from faultbox.model.sources import Program
from faultbox.model.suite import Suite
from faultbox.run.campaign import Campaign
from faultbox.run.runner import Job, Runner

if TYPE_CHECKING:
    from faultbox.run.side_by_side import SideBySide

MOST_WORKERS = 256


def check_workers(count: int, suite: Suite) -> None:
    if not 1 <= count <= MOST_WORKERS:
        raise UsageError(f"--jobs {count} is out of range", f"Give 1 to {MOST_WORKERS}.")
    for name, service in suite.services.items():
        if count > 1 and not isinstance(service.source, Program | Mock):
            raise UsageError(
                f'--jobs runs only programs and mocks, and "{name}" is neither '
                f"({type(service.source).__name__.lower()}): no worker's network would reach it",
                "Leave --jobs out, or split the tests over machines with --shard.",
                location=service.location,
            )


def pool_for(
    runner: Runner, campaign: Campaign, jobs: Sequence[Job], workers: int
) -> "InTurn | SideBySide":
    if workers <= 1 or not jobs:
        return InTurn(runner, campaign, jobs)
    from faultbox.run.side_by_side import SideBySide

    return SideBySide(runner, campaign, jobs, workers)


class InTurn:
    """In this process."""

    def __init__(self, runner: Runner, campaign: Campaign, jobs: Sequence[Job]) -> None:
        self._runner, self._campaign, self._jobs = runner, campaign, jobs

    def __enter__(self) -> Self:
        self.scratch = self._runner.__enter__().scratch
        self.notices = self._runner.detection.notices()
        return self

    def __exit__(self, *_: object) -> None:
        self._runner.__exit__()

    def results(self, on_passing_run: Callable[[TestResult], None]) -> Iterator[TestResult]:
        for job in self._jobs:
            yield from self._campaign.results(self._runner, job, on_passing_run)

    def detection(self) -> dict[str, Any]:
        return self._runner.detection.describe()
