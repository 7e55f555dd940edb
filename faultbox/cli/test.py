"""faultbox test"""

from collections.abc import Sequence
from typing import Literal

from faultbox.model.errors import SpecError, UsageError


def test(
    spec: str = "faultbox.star",
    *,
    test: Sequence[str] = (),
    seed: int | None = None,
    runs: int | None = None,
    show: Literal["all", "fail"] | None = None,
    explore: Literal["all", "sample"] | None = None,
    bundle: str | None = None,
    no_bundle: bool = False,
    compression: Literal["gzip", "zstd"] = "gzip",
    no_redact: bool = False,
    output: str | None = None,
    format: Literal["text", "json"] = "text",
    normalize: str | None = None,
    shiviz: str | None = None,
    junit: str | None = None,
    require_faults: bool = False,
    strict_determinism: bool | None = None,
    allow: Sequence[str] = (),
    verify_determinism: int | None = None,
    jobs: int = 1,
    shard: str | None = None,
    dry_run: bool = False,
) -> int:
    """Run a spec's tests and write a bundle.

    Args:
        spec: The spec file, or a folder that holds faultbox.star.
        test: Run only these: a name with or without test_, a glob, or ~regex.
        seed: The source of every random decision. By default a new one.
        runs: Run each test on this many seeds, or schedules, and stop it at its first failure.
        show: Whether to print the runs that pass on the way. By default, not when exploring.
        explore: Vary the order of what happens at once inside parallel(): every order, up to
            1,000, or 100 drawn from the seed.
        bundle: Where to write the bundle. By default $FAULTBOX_BUNDLE_DIR, or this folder.
        no_bundle: Write no bundle.
        compression: How the bundle is compressed.
        no_redact: Leave secrets unmasked.
        output: Also write trace.json to this file.
        format: With json, trace.json goes to stdout.
        normalize: Write the trace without times, pids and ports to this file, for diff.
        shiviz: Write the trace to this file as a log for ShiViz.
        junit: Write the results to this file as JUnit XML.
        require_faults: Fail a test that has a rule which could not fire.
        strict_determinism: Whether a leak fails its test, whatever the spec says.
        allow: Tolerate leaks of this category: clock, rand, dns, network-unmediated or
            fs-unmediated. Several can be joined with commas.
        verify_determinism: Run each test N times on one seed, and fail it if the runs differ.
        jobs: Run this many leaves side by side, each worker in its own network namespace.
        shard: Run only share K of N, written K/N. `faultbox merge` joins the bundles.
        dry_run: List the tests that would run, and start nothing.

    Example:
        faultbox test faultbox.star --test 'disk_*' --seed 42
    """
    from faultbox.cli.drift import check_before_tests, lock_path
    from faultbox.cli.opening import open_spec
    from faultbox.cli.options import allowed_categories, check_against, checked_runs, checked_seed
    from faultbox.cli.running import run_jobs
    from faultbox.model.results import RunOptions
    from faultbox.report.terminal import note, printable
    from faultbox.run.campaign import Campaign, job_for
    from faultbox.run.planning import plan_leaves
    from faultbox.run.pool import check_workers
    from faultbox.run.recording import Outputs
    from faultbox.run.selection import select_leaves
    from faultbox.run.sharding import take_share
    from faultbox.run.verify import VerifyingRunner

    if bundle is not None and no_bundle:
        raise UsageError("--bundle and --no-bundle contradict each other", "Give only one.")
    if runs is not None and runs < 1:
        raise UsageError(f"--runs {runs} would run nothing", "Give 1 or more.")
    seed = checked_seed(seed)
    options = RunOptions(
        require_faults=require_faults,
        strict_determinism=strict_determinism,
        allow=allowed_categories(allow),
        verify_determinism=checked_runs(verify_determinism),
        explore=explore is not None,
    )
    loaded = open_spec(spec)
    check_against(loaded.suite.contract, options)
    if not loaded.suite.tests:
        raise SpecError(f"{spec} has no tests", "Define a function whose name starts with test_.")
    check_workers(jobs, loaded.suite)
    work = [job_for(loaded.suite, leaf, seed) for leaf in select_leaves(plan_leaves(loaded), test)]
    campaign, share = Campaign(runs, explore), None
    if shard is not None:
        share, work = take_share(shard, loaded.suite, work, campaign)
        empty = "" if work else ", so there is nothing to run here"
        note(f"shard {share} has {len(work)} of {share.total} leaves{empty}")
    if dry_run:
        for job in work:
            print(printable(job.leaf.name))
        return 0
    check_before_tests(loaded.suite)
    outputs = Outputs(
        bundle=not no_bundle,
        bundle_path=bundle,
        compression=compression,
        redact=not no_redact,
        trace_path=output,
        trace_to_stdout=format == "json",
        normalized_path=normalize,
        shiviz_path=shiviz,
        junit_path=junit,
        inputs=(lock_path(loaded.suite),),
    )
    rerun = ["faultbox", "test", str(loaded.suite.path), *options.flags()]
    if explore:
        rerun += [f"--explore={explore}", *([f"--runs={runs}"] if runs else [])]
    return run_jobs(
        VerifyingRunner(loaded, options),
        work,
        seed,
        outputs,
        rerun,
        campaign=campaign,
        workers=jobs,
        shard=share,
        show_passing_runs=show == "all" or (show is None and explore is None),
    ).exit_code
