"""Runs a list of jobs in worker processes."""

import contextlib
import signal
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any, Self

from msgspec.structs import replace

from faultbox.linux.interrupts import interrupt_signals
from faultbox.model.errors import FaultboxError
from faultbox.model.results import TestResult
from faultbox.run.campaign import Campaign
from faultbox.run.ending import diagnostic_of, errored
from faultbox.run.runner import Job, Runner
from faultbox.run.scratch import scratch_folder
from faultbox.run.worker import Report, Worker
from faultbox.trace.log import EventLog


class SideBySide:
    """This process starts no thread, so that it can fork one at any time."""

    def __init__(self, runner: Runner, campaign: Campaign, jobs: Sequence[Job], count: int) -> None:
        self._runner, self._campaign, self._jobs = runner, campaign, jobs
        self._count = min(count, len(jobs))
        self._workers: list[Worker] = []
        self._waiting = deque(range(len(jobs)))
        self._busy: dict[Worker, int] = {}
        self._reports: defaultdict[int, deque[Report]] = defaultdict(deque)
        self._settled: set[tuple[int, str]] = set()
        self._gaps: dict[str, None] = {}
        self._interrupted = False

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as resources:
            self.scratch = resources.enter_context(scratch_folder())
            for number in interrupt_signals():
                resources.callback(signal.signal, number, signal.signal(number, self._interrupt))
            resources.callback(self._close_workers)
            started = [self._fork() for _ in range(self._count)]
            ready = [worker.await_ready() for worker in started]
            self.notices = list(dict.fromkeys(text for each in ready for text in each.notices))
            self._detection = ready[0].detection
            self._resources = resources.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def results(self, on_passing_run: Callable[[TestResult], None]) -> Iterator[TestResult]:
        for worker in list(self._workers):
            self._assign(worker)
        for position in range(len(self._jobs)):
            while True:
                while not self._reports[position]:
                    self._collect()
                report = self._absorb(self._reports[position].popleft())
                if report.error:
                    raise report.error
                if report.result is None:
                    break
                if report.is_final:
                    yield report.result
                else:
                    on_passing_run(report.result)

    def detection(self) -> dict[str, Any]:
        return self._detection | ({"gaps": list(self._gaps)} if self._gaps else {})

    def _fork(self) -> Worker:
        try:
            self._workers.append(Worker(self._runner, self._campaign, self._jobs, self._workers))
        except OSError as error:
            message = f"cannot start a worker process: {error.strerror}"
            raise FaultboxError(message, "Use fewer --jobs.") from error
        return self._workers[-1]

    def _assign(self, worker: Worker) -> None:
        if self._waiting:
            self._busy[worker] = self._waiting.popleft()
            worker.assign(self._busy[worker], self._interrupted)

    def _collect(self) -> None:
        readable = wait([worker.connection for worker in self._busy])
        for worker in [each for each in self._busy if each.connection in readable]:
            try:
                report = worker.report()
            except FaultboxError as error:
                self._give_up(self._busy.pop(worker), error)
                self._replace_worker()
                continue
            self._reports[self._busy[worker]].append(report)
            if report.result is None:
                del self._busy[worker]
                self._assign(worker)
            elif report.is_final:
                self._settled.add((self._busy[worker], report.result.name))

    def _replace_worker(self) -> None:
        while self._waiting:
            try:
                worker = self._fork()
                worker.await_ready()
            except FaultboxError as error:
                if self._busy:
                    return
                self._give_up(self._waiting.popleft(), error)
            else:
                self._assign(worker)
                return

    def _give_up(self, position: int, error: FaultboxError) -> None:
        job = self._jobs[position]
        if (position, job.leaf.name) in self._settled:
            self._reports[position].append(Report())
            return
        events = EventLog(self.scratch / f"lost-{position}")
        events.close()
        result = TestResult(job.leaf.name, job.seed, errored(error), 0, events.path)
        result.diagnostics, result.derived_from = [diagnostic_of(error)], job.derived_from
        self._reports[position] += [Report(result), Report()]

    def _absorb(self, report: Report) -> Report:
        """Notes what the worker read. A bundle holds one copy of a file, so all must agree."""
        suite = self._runner.spec.suite
        self._gaps |= dict.fromkeys(report.gaps)
        for name, answer in report.getenv.items():
            suite.getenv.setdefault(name, answer)
        files = report.files.items()
        changed = [path for path, read in files if suite.files.setdefault(path, read) != read]
        if not changed:
            return report
        error = FaultboxError(
            f"{changed[0]} changed while the tests ran, so they read different contents",
            "Keep the files that the spec reads unchanged, or leave --jobs out.",
        )
        if report.result is None or not report.is_final:
            return replace(report, error=error)
        notes = [diagnostic_of(error), *report.result.diagnostics]
        result = replace(report.result, verdict=errored(error), diagnostics=notes)
        return replace(report, result=result)

    def _interrupt(self, *_: object) -> None:
        self._interrupted = True
        for worker in self._workers:
            worker.interrupt()

    def _close_workers(self) -> None:
        for worker in self._busy:
            worker.interrupt()
        for worker in self._workers:
            worker.connection.close()
        for worker in self._workers:
            worker.close()
