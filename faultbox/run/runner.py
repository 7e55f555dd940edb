"""A suite's life: its scratch folder, its event loop, and one test after another."""

import contextlib
import itertools
import logging
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from faultbox.faults import coverage
from faultbox.faults.choices import ChoiceRecord
from faultbox.faults.schedule import Gate
from faultbox.linux import heap
from faultbox.model.addresses import AddressBook
from faultbox.model.leaves import Leaf, Picks
from faultbox.model.results import Choices, Outcome, RunOptions, TestResult, Verdict
from faultbox.model.suite import TestCase
from faultbox.proxy.switchboard import Switchboard
from faultbox.run.attempt import Attempt
from faultbox.run.detection import Detection, Leaks
from faultbox.run.ending import Interrupts
from faultbox.run.loop import background_loop
from faultbox.run.scratch import scratch_folder
from faultbox.run.search.injection import filter_needs
from faultbox.spec import Spec
from faultbox.targets.base import Surroundings, Target
from faultbox.targets.resources import Resources
from faultbox.trace.log import EventLog

_log = logging.getLogger(__name__)


class Job(msgspec.Struct, frozen=True):
    """One run of one test."""

    test: TestCase
    seed: int
    # An earlier run's choices, which take precedence over the seed.
    choices: Choices = msgspec.field(default_factory=dict)
    picks: Picks = ()
    pruned: str = ""
    # The run's seed, where `seed` is a leaf's own.
    derived_from: int | None = None
    unplanned: tuple[str, ...] = ()

    @property
    def leaf(self) -> Leaf:
        return Leaf(self.test.name, self.picks, self.pruned, self.unplanned)

    @property
    def run_seed(self) -> int:
        return self.seed if self.derived_from is None else self.derived_from


class Runner:
    """Use as a context manager. Results point into the scratch folder, and last as long."""

    def __init__(self, spec: Spec, options: RunOptions) -> None:
        self.spec = spec
        self.options = options
        suite = spec.suite
        self._switchboard: Switchboard | None = None
        self._filters = {
            name: coverage.estimate(service, suite.words)
            for name, service in suite.services.items()
        }
        if suite.needs_proxy or (options.explore and len(suite.services) > 1):
            self._start_proxying()
        self.notify: Callable[[str], None] = lambda text: None
        self._kept: dict[str, Target] = {}
        self._attempts = itertools.count(1)

    def __enter__(self) -> "Runner":
        heap.share_one_heap()
        with contextlib.ExitStack() as resources:
            self.scratch = resources.enter_context(scratch_folder())
            self._data = resources.enter_context(scratch_folder())
            # A service with `user=` must pass through it.
            self._data.chmod(0o711)
            (self._data / "reused").mkdir()
            (self._data / "reused").chmod(0o711)
            self._loop = resources.enter_context(background_loop())
            self.interrupts = resources.enter_context(Interrupts(self._loop))
            detection = contextlib.closing(Detection(self.spec.suite, self.options))
            self.detection = resources.enter_context(detection)
            self._shared = resources.enter_context(contextlib.closing(Resources(self.notify)))
            resources.callback(self._stop_proxying)
            resources.callback(self._stop_reused)
            resources.enter_context(heap.sparing_what_exists())
            self._resources = resources.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    @property
    def folders(self) -> tuple[Path, ...]:
        """What is left behind if the process is killed."""
        return self.scratch, self._data

    def run(self, job: Job) -> TestResult:
        """Raises LeafSplit when the test meets a choice that the job has no pick for."""
        for need in filter_needs(self.spec.suite, job.choices):
            self._widen(need)
        while True:
            try:
                return self._attempt(job)
            except coverage.FilterTooNarrow as narrow:
                _log.debug("starting %s again: %s", job.test.name, narrow)
                self._widen(narrow)

    def _widen(self, narrow: coverage.FilterTooNarrow) -> None:
        self._filters[narrow.service] |= coverage.with_near_misses(narrow.syscalls)
        if coverage.PROXYING in narrow.syscalls and not self._switchboard:
            self._start_proxying()

    def _start_proxying(self) -> None:
        self._switchboard = Switchboard()
        self._filters = {name: held | {coverage.PROXYING} for name, held in self._filters.items()}

    def _stop_proxying(self) -> None:
        if self._switchboard:
            self._loop.call_soon_threadsafe(self._switchboard.drop_callers_except, ())

    def _stop_reused(self) -> None:
        with contextlib.ExitStack() as stops:
            for target in self._kept.values():
                stops.callback(target.stop)

    def _attempt(self, job: Job) -> TestResult:
        number = next(self._attempts)
        heap.release_garbage_when_due(number)
        folder, data = self.scratch / str(number), self._data / str(number)
        folder.mkdir()
        data.mkdir()
        data.chmod(0o711)
        ending = self.interrupts.new_ending()
        events, addresses = EventLog(folder / "events"), AddressBook()
        choices = ChoiceRecord(job.seed, job.choices)
        if job.pruned:
            ending.end(Verdict(Outcome.HALTED, job.pruned, location=job.test.location))

        def record_release(service: str, what: str) -> None:
            events.emit("schedule", service, {"event": what})

        leaks = Leaks(self.detection, addresses, events)
        surroundings = Surroundings(
            suite=self.spec.suite,
            loop=self._loop,
            events=events,
            choices=choices,
            gate=Gate(self._loop, choices, record_release) if self.options.explore else None,
            addresses=addresses,
            folder=folder,
            data=data,
            lasting_data=self._data / "reused",
            resources=self._shared,
            filters=dict(self._filters),
            on_error=ending.fail,
            pause=lambda seconds: ending.wait(timeout=seconds),
            watching=self.detection.watching,
            switchboard=self._switchboard,
            witness_for=leaks.witness_for,
        )
        attempt = Attempt(
            self.spec, self.options, surroundings, ending, leaks, self._kept, job.leaf
        )
        return replace(attempt.run(job.test), derived_from=job.derived_from)
