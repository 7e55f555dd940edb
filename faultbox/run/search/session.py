"""The run around a search: its services' resources first, and its bundle last."""

import contextlib
import time
from collections.abc import Iterator
from datetime import UTC, datetime

from faultbox.model.results import RunResult
from faultbox.report.terminal import note, warn
from faultbox.run.recording import Outputs, Recording
from faultbox.run.runner import Runner


@contextlib.contextmanager
def recorded(runner: Runner, seed: int, outputs: Outputs) -> Iterator[Recording]:
    """Writes a bundle of the results that were put in the recording's run, if there are any."""
    run, began = RunResult(seed, runner.options, datetime.now(UTC)), time.monotonic_ns()
    runner.notify = note
    with runner:
        recording = Recording(outputs, runner.spec.suite, run, runner.scratch, rerun=[])
        for notice in runner.detection.notices():
            note(notice)
        yield recording
        run.duration_ms = (time.monotonic_ns() - began) // 1_000_000
        run.detection = runner.detection.describe()
        if run.tests:
            recording.finish()
        for warning in recording.warnings:
            warn(warning)
