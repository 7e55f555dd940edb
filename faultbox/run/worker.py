"""A forked process that runs leaves in its own network namespace, and what it reports."""

import contextlib
import logging
import os
import signal
import sys
from collections.abc import Iterable, Sequence
from itertools import islice
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from faultbox.linux.isolation import die_with, enter_own_network
from faultbox.model.errors import FaultboxError
from faultbox.model.results import TestResult
from faultbox.run.campaign import Campaign
from faultbox.run.runner import Job, Runner
from faultbox.run.scratch import adopted

_log = logging.getLogger(__name__)


class Ready(msgspec.Struct, frozen=True):
    folders: tuple[Path, ...]
    notices: list[str]
    detection: dict[str, Any]


class Report(msgspec.Struct, frozen=True):
    """A job gives any number with a result, and then one without."""

    result: TestResult | None = None
    # False for a run that passed on the way to its leaf's result.
    is_final: bool = True
    # What the spec has read since the last report.
    files: dict[Path, bytes] = msgspec.field(default_factory=dict)
    getenv: dict[str, str | None] = msgspec.field(default_factory=dict)
    gaps: tuple[str, ...] = ()
    # Ends the whole run, as it would without workers.
    error: FaultboxError | None = None


class WorkerLostError(FaultboxError):
    """A worker ended before it was told to."""


class Worker:
    """The parent's handle. Results point into the worker's folders, which last until `close`."""

    def __init__(
        self, runner: Runner, campaign: Campaign, jobs: Sequence[Job], others: Iterable["Worker"]
    ) -> None:
        """The caller has no other thread, and has not entered `runner`."""
        self.connection, theirs = Pipe()
        self._folders = contextlib.ExitStack()
        self._status: int | None = None
        parent = os.getpid()
        sys.stdout.flush()
        self._pid = os.fork()
        if not self._pid:
            for each in (self, *others):
                each.connection.close()
                each._status = 0
            _live(theirs, parent, runner, campaign, jobs)
        theirs.close()

    def await_ready(self) -> Ready:
        ready: Ready = self._receive()
        for folder in ready.folders:
            self._folders.enter_context(adopted(folder))
        return ready

    def assign(self, position: int, interrupted: bool) -> None:
        # A death shows at the next `report`.
        with contextlib.suppress(OSError):
            self.connection.send((position, interrupted))

    def report(self) -> Report:
        report: Report = self._receive()
        return report

    def interrupt(self) -> None:
        if self._status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGTERM)

    def close(self) -> None:
        self.connection.close()
        self._reap()
        self._folders.close()

    def _receive(self) -> Any:
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            status = self._reap()
            how = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
            raise WorkerLostError(
                f"the worker process {how}", "If memory ran out, use fewer --jobs."
            ) from None
        if isinstance(message, FaultboxError):
            raise message
        return message

    def _reap(self) -> int:
        if self._status is None:
            self._status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        return self._status


def _live(
    connection: Connection, parent: int, runner: Runner, campaign: Campaign, jobs: Sequence[Job]
) -> NoReturn:
    try:
        enter_own_network()
        die_with(parent)
        with runner:
            detection = runner.detection
            connection.send(Ready(runner.folders, detection.notices(), detection.describe()))
            _serve(connection, runner, campaign, jobs)
    except (EOFError, ConnectionError):
        pass
    except BaseException as error:
        connection.send(error if isinstance(error, FaultboxError) else _unexpected(error))
    finally:
        # Whatever else would run on the way out is the parent's.
        os._exit(0)


def _serve(connection: Connection, runner: Runner, campaign: Campaign, jobs: Sequence[Job]) -> None:
    suite = runner.spec.suite
    sent = [len(suite.files), len(suite.getenv)]

    def report(
        result: TestResult | None, is_final: bool = True, error: FaultboxError | None = None
    ) -> None:
        files = dict(islice(suite.files.items(), sent[0], None))
        getenv = dict(islice(suite.getenv.items(), sent[1], None))
        sent[:] = len(suite.files), len(suite.getenv)
        gaps = tuple(runner.detection.gaps)
        connection.send(Report(result, is_final, files, getenv, gaps, error))

    while True:
        position, interrupted = connection.recv()
        if interrupted:
            runner.interrupts.received = True
        try:
            for result in campaign.results(runner, jobs[position], lambda run: report(run, False)):
                report(result)
        except FaultboxError as error:
            report(None, error=error)
        except Exception as error:
            # Sent from here, since leaving the runner would remove the earlier results' files.
            connection.send(_unexpected(error))
        else:
            report(None)


def _unexpected(error: BaseException) -> WorkerLostError:
    _log.debug("a worker broke down", exc_info=error)
    return WorkerLostError(
        f"the worker process met an unexpected {type(error).__name__}: {error}",
        "Rerun with --debug for details.",
    )
