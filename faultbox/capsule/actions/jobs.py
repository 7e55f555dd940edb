"""Which job and step of a run is the failure."""

from faultbox.capsule.actions.github import Job, Run, Step
from faultbox.model.errors import UsageError, did_you_mean

# Likeliest cause first: one failure in a matrix cancels the jobs beside it.
FAILURES = ("failure", "timed_out", "action_required", "cancelled")


def failed_jobs(jobs: list[Job]) -> list[Job]:
    return [job for failure in FAILURES for job in jobs if job.conclusion == failure]


def failed_step(job: Job) -> Step | None:
    steps = job.steps or []
    return next((step for each in FAILURES for step in steps if step.conclusion == each), None)


def choose_job(run: Run, jobs: list[Job], name: str | None, linked: Job | None) -> Job:
    """`name` is from --job, and `linked` from the URL."""
    if linked and name not in (None, linked.name):
        raise UsageError(
            f'--job is "{name}", but the URL is of the job "{linked.name}"', "Leave out --job."
        )
    failed = failed_jobs(jobs)
    if linked or name is not None:
        named = [linked] if linked else [job for job in (*failed, *jobs) if job.name == name]
        if not named:
            choices = did_you_mean(name or "", (job.name for job in jobs))
            raise UsageError(f'run {run.id} has no job "{name}"', choices)
        job = named[0]
        if job.conclusion in FAILURES:
            return job
        state = f"did not fail ({job.conclusion})" if job.conclusion else "is still in progress"
        others = ", ".join(f'"{each.name}"' for each in failed)
        raise UsageError(f'the job "{job.name}" {state}', others and f"Failed jobs: {others}.")
    if failed:
        return failed[0]
    if run.status != "completed":
        raise UsageError(
            f"run {run.id} is still in progress, and no job has failed", "Capture it once one has."
        )
    raise UsageError(
        f"run {run.id} has no failed job (its conclusion is {run.conclusion})",
        "For an earlier attempt, end the URL with /attempts/N." if run.run_attempt > 1 else "",
    )
