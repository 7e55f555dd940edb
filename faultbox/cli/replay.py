"""faultbox replay"""

import os
from collections.abc import Sequence
from typing import Literal


def replay(
    file: str,
    *,
    test: Sequence[str] = (),
    seed: int | None = None,
    source: str | None = None,
    allow_live: bool = False,
    extract_only: str | None = None,
    bundle: str | None = None,
    output: str | None = None,
    format: Literal["text", "json"] = "text",
    junit: str | None = None,
) -> int:
    """Run a bundle's tests again. This runs the programs that the bundle names or holds.

    Args:
        file: A .fb file, or a folder that one was extracted into.
        test: Run only these: a name with or without test_, a glob, or ~regex.
        seed: Another seed than the recorded one.
        source: Use today's spec and programs in this folder: the way to check a fix.
        allow_live: Let the spec attach to processes, call remote hosts and mount volumes.
        extract_only: Unpack the spec's files into this folder, and run nothing.
        bundle: Write a bundle of the replay here.
        output: Also write the replay's trace.json to this file.
        format: With json, the replay's trace.json goes to stdout.
        junit: Write the replay's results to this file as JUnit XML.

    Example:
        faultbox replay run-2026-04-22T15-03-11-42.fb --test test_disk_full
    """
    from pathlib import Path

    from faultbox.bundle.reach import ALLOW_LIVE
    from faultbox.bundle.reader import Bundle
    from faultbox.cli.options import check_against, checked_seed
    from faultbox.cli.running import run_jobs
    from faultbox.model.errors import UsageError
    from faultbox.model.results import ExitCode, ReplayLabel, TestResult
    from faultbox.report.terminal import indented, printable, say, warn
    from faultbox.run.recording import Outputs
    from faultbox.run.replay import Replay
    from faultbox.run.scratch import scratch_folder
    from faultbox.run.verify import VerifyingRunner

    if extract_only == "":
        raise UsageError("--extract-only needs a folder")
    opened = Bundle.open(file)
    if extract_only is not None:
        if format == "json" or any(each is not None for each in (bundle, output, junit)):
            raise UsageError(
                "--extract-only runs nothing, so it has no results to write",
                "Leave out --bundle, --output, --format and --junit.",
            )
        opened.extract(extract_only, "spec/")
        say(f"Spec: {printable(str(opened.spec_path(Path(extract_only))))}")
        return 0
    run_seed = opened.manifest.seed if seed is None else checked_seed(seed)
    labels: list[ReplayLabel | None] = []

    def show_comparison(result: TestResult) -> None:
        comparison = session.compare(result)
        labels.append(comparison.label)
        if comparison.label:
            say(f"  replay: {comparison.label}")
        if comparison.difference:
            say(indented(comparison.difference.describe("recorded", "now")))

    with scratch_folder() as scratch:
        session = Replay(opened, scratch, source, allow_live)
        check_against(session.spec.suite.contract, opened.manifest.options)
        jobs = session.jobs(test, seed)
        for warning in session.warnings():
            warn(warning)
        outputs = Outputs(
            bundle=bundle is not None,
            bundle_path=bundle,
            trace_path=output,
            trace_to_stdout=format == "json",
            junit_path=junit,
            inputs=(Path(file),),
        )
        rerun = ["faultbox", "replay", os.path.abspath(file)]
        rerun += [] if source is None else ["--source", os.path.abspath(source)]
        rerun += [ALLOW_LIVE] if allow_live else []
        runner = VerifyingRunner(session.spec, opened.manifest.options)
        run = run_jobs(runner, jobs, run_seed, outputs, rerun, show_comparison)
    return ExitCode.UNABLE if ReplayLabel.ENVIRONMENT in labels else run.exit_code
