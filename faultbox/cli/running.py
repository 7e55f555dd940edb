"""Runs tests for `test` and `replay`, and prints and records their results."""

import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from faultbox.model.results import RunResult, TestResult
from faultbox.model.shards import Shard
from faultbox.report import github
from faultbox.report.positive_control import PositiveControls
from faultbox.report.progress import Progress
from faultbox.report.status_line import StatusLine
from faultbox.report.summary import show_summary
from faultbox.report.terminal import note, printable, say, warn
from faultbox.run.campaign import Campaign
from faultbox.run.packed_results import PackedResults
from faultbox.run.pool import pool_for
from faultbox.run.recording import Outputs, Recording
from faultbox.run.runner import Job, Runner

_ONE_RUN = Campaign()


def run_jobs(
    runner: Runner,
    jobs: Sequence[Job],
    seed: int,
    outputs: Outputs,
    rerun: list[str],
    after_each: Callable[[TestResult], None] = lambda result: None,
    campaign: Campaign = _ONE_RUN,
    show_passing_runs: bool = False,
    workers: int = 1,
    shard: Shard | None = None,
) -> RunResult:
    """Runs, prints and records. `rerun` starts the replay line when no bundle is written."""
    run = RunResult(seed, runner.options, datetime.now(UTC), tests=PackedResults(), shard=shard)
    began, progress = time.monotonic_ns(), Progress()
    runner.notify = note
    controls = PositiveControls()
    with StatusLine(len(jobs)) as status, pool_for(runner, campaign, jobs, workers) as pool:
        recording = Recording(outputs, runner.spec.suite, run, pool.scratch, rerun)
        say(f"Seed: {seed}")
        for notice in pool.notices:
            note(notice)

        def show(result: TestResult) -> None:
            progress.show(result, recording.masker().text)

        def on_passing_run(result: TestResult) -> None:
            controls.observe(result)
            status.count_run()
            if show_passing_runs:
                show(result)

        status.start()
        for result in pool.results(on_passing_run):
            controls.observe(result)
            status.count(result)
            run.tests.append(result)
            show(result)
            after_each(result)
        status.stop()
        controls.diagnose(run, runner.spec.suite)
        run.duration_ms = (time.monotonic_ns() - began) // 1_000_000
        run.detection = pool.detection()
        try:
            recording.finish()
        finally:
            github.publish(
                run, runner.spec.suite, recording.masker().text, recording.replay_command
            )
            show_summary(run, recording.replay_command)
            for warning in recording.warnings:
                warn(warning)
            if recording.bundle:
                say(f"Bundle: {printable(str(recording.bundle))}")
    return run
