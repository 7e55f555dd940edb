"""faultbox shrink"""

from collections.abc import Sequence

from faultbox.model.errors import UsageError


def shrink(
    file: str,
    *,
    test: Sequence[str] = (),
    time: str = "5m",
    allow_live: bool = False,
    bundle: str | None = None,
) -> int:
    """Find the fewest faults and reorderings that still give a bundle's failure.

    Args:
        file: A .fb file, or a folder that one was extracted into.
        test: Shrink only these: a name with or without test_, a glob, or ~regex.
        time: Start no further run after this long, and keep the best so far.
        allow_live: Let the spec attach to processes, call remote hosts and mount volumes.
        bundle: Where to write the new bundle. By default $FAULTBOX_BUNDLE_DIR, or this folder.

    Example:
        faultbox shrink run-2026-04-22T15-03-11-42.fb --bundle small.fb
    """
    from pathlib import Path

    from faultbox.bundle.reader import Bundle
    from faultbox.cli.options import check_against
    from faultbox.model.results import ExitCode
    from faultbox.report.terminal import printable, say, warn
    from faultbox.run.recording import Outputs
    from faultbox.run.replay import Replay
    from faultbox.run.scratch import scratch_folder
    from faultbox.run.search.budget import Budget
    from faultbox.run.search.session import recorded
    from faultbox.run.search.shrink import Shrink
    from faultbox.run.search.shrink_report import follow
    from faultbox.run.verify import VerifyingRunner

    budget, opened = Budget(time), Bundle.open(file)
    outputs, finished = Outputs(bundle_path=bundle, inputs=(Path(file),)), True
    with scratch_folder() as scratch:
        replay = Replay(opened, scratch, allow_live=allow_live)
        check_against(replay.spec.suite.contract, opened.manifest.options)
        jobs = [job for job in replay.jobs(test, None) if replay.went_wrong(job.leaf.name)]
        if not jobs:
            raise UsageError(
                f"{file} records no failure" + " of these tests" * bool(test),
                "Give the bundle of a run in which a test failed or hung.",
            )
        for warning in replay.warnings():
            warn(warning)
        runner = VerifyingRunner(replay.spec, opened.manifest.options)
        with recorded(runner, opened.manifest.seed, outputs) as recording:
            for job in jobs:
                search = Shrink(runner, job, replay.reproduces, budget)
                best = follow(job.leaf.name, search, recording.masker().text)
                recording.run.tests += [best] if best else []
                finished &= bool(best) and not search.stopped
    for result in recording.run.tests:
        say(f"Replay: {printable(recording.replay_command(result))}")
    if recording.bundle:
        say(f"Bundle: {printable(str(recording.bundle))}")
    return ExitCode.PASSED if finished else ExitCode.INCONCLUSIVE
