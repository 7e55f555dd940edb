"""faultbox sweep"""

from collections.abc import Sequence

from faultbox.model.errors import UsageError

_FOR_ERRORS = "a service must use a file or call another service"
_FOR_POWER_CUTS = "a service that Faultbox starts must keep a file in ${FAULTBOX_DATA_DIR}"


def sweep(
    spec: str = "faultbox.star",
    *,
    test: Sequence[str] = (),
    crash: bool = False,
    runs: int = 200,
    time: str = "10m",
    seed: int | None = None,
    bundle: str | None = None,
    dry_run: bool = False,
) -> int:
    """Run a passing test once, then once for each fault that could land in it.

    Args:
        spec: The spec file, or a folder that holds faultbox.star.
        test: The tests to sweep: a name with or without test_, a glob, or ~regex.
        crash: Try a power cut at each durability point and after each step, in place of errors.
        runs: Try at most this many faults, spread over the points.
        time: Start no further run after this long.
        seed: The source of every random decision. By default a new one.
        bundle: Where to write the bundle. By default $FAULTBOX_BUNDLE_DIR, or this folder.
        dry_run: Run each test once, list its points, and inject nothing.

    Example:
        faultbox sweep faultbox.star --test order_is_stored --time 2m
    """
    from faultbox.cli.drift import check_before_tests, lock_path
    from faultbox.cli.opening import open_spec
    from faultbox.cli.options import checked_seed
    from faultbox.model.results import ExitCode, Outcome, RunOptions
    from faultbox.report.progress import Progress
    from faultbox.report.terminal import indented, printable, say
    from faultbox.run.campaign import job_for
    from faultbox.run.planning import plan_leaves
    from faultbox.run.recording import Outputs
    from faultbox.run.runner import Runner
    from faultbox.run.search import sweep_report as report
    from faultbox.run.search.budget import Budget
    from faultbox.run.search.session import recorded
    from faultbox.run.search.sweep import Sweep
    from faultbox.run.selection import select_leaves

    if not test:
        raise UsageError("sweep needs --test", "Name a test that passes, or give '*' for all.")
    budget, seed, loaded = Budget(time, runs), checked_seed(seed), open_spec(spec)
    leaves = select_leaves(plan_leaves(loaded), test)
    check_before_tests(loaded.suite)
    runner, progress = Runner(loaded, RunOptions()), Progress()
    search = Sweep(runner, budget, crash)
    outputs = Outputs(bundle=not dry_run, bundle_path=bundle, inputs=(lock_path(loaded.suite),))

    def show(*lines: str) -> None:
        for line in lines:
            say(indented(recording.masker().text(line), ""))

    with recorded(runner, seed, outputs) as recording:
        say(f"Seed: {seed}")
        for leaf in leaves:
            for baseline in search.survey(job_for(loaded.suite, leaf, seed)):
                progress.show(report.without_watchers(baseline.result), recording.masker().text)
                if runner.interrupts.received:
                    return ExitCode.INCONCLUSIVE
                outcome = baseline.result.verdict.outcome.counts_as
                if outcome not in (Outcome.PASSED, Outcome.HALTED):
                    raise UsageError(
                        f"{baseline.result.name} does not pass before any fault is injected",
                        "Make it pass, or sweep another test.",
                    )
                show(*report.points_lines(baseline))
        if not any(baseline.sites for baseline in search.baselines):
            raise UsageError(
                "there is no point where a fault could land",
                f"While the test's body runs, {_FOR_POWER_CUTS if crash else _FOR_ERRORS}.",
            )
        if dry_run:
            return ExitCode.PASSED
        for trial in search.run():
            recording.run.tests.append(trial.result)
            show(report.trial_line(trial))
    show(*report.summary_lines(search, recording.replay_command))
    if recording.bundle:
        say(f"Bundle: {printable(str(recording.bundle))}")
    return report.exit_code(search, runner.interrupts.received)
