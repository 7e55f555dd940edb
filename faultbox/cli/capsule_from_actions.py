"""faultbox capsule from-actions"""


def from_actions(
    run: str,
    *,
    replay: str,
    repo: str | None = None,
    output: str | None = None,
    scenario: str | None = None,
    job: str | None = None,
    required_quality: str = "semantically_identical",
    max_log_bytes: int = 262144,
    no_logs: bool = False,
) -> int:
    """Capture a failed GitHub Actions run as a capsule, through your gh login.

    Args:
        run: The URL of a run, attempt or job, or a run's id.
        replay: The shell command that repeats the failure. It is recorded as written.
        repo: OWNER/NAME or HOST/OWNER/NAME. Needed with a run's id.
        output: The capsule's folder, instead of capsules/OWNER-NAME-actions-ID.
        scenario: A description, instead of one made from the run.
        job: The name of the failed job, when there are several.
        required_quality: The replay quality to record.
        max_log_bytes: How much of the end of the failed step's log to keep.
        no_logs: Fetch no log, so that any nonzero exit reproduces the failure.

    Example:
        faultbox capsule from-actions 123456 --repo example-org/my-app --replay 'go test ./...'
    """
    from faultbox.capsule.actions.capture import Request, capture
    from faultbox.capsule.actions.reference import parse_reference
    from faultbox.capsule.manifest import ReplayPlan
    from faultbox.model.errors import UsageError
    from faultbox.report.terminal import note, printable, say, warn

    texts = {"--replay": replay, "--output": output, "--required-quality": required_quality}
    for flag, text in texts.items():
        if text is not None and not text.strip():
            raise UsageError(f"{flag} is empty", "Give it a value.")
    if max_log_bytes < 1:
        raise UsageError("--max-log-bytes must be 1 or more", "To keep no log, use --no-logs.")
    request = Request(
        reference=parse_reference(run, repo),
        replay=ReplayPlan(replay, required_quality=required_quality),
        output=output,
        scenario=scenario,
        job=job,
        max_log_bytes=None if no_logs else max_log_bytes,
    )
    capsule = capture(request, warn)
    manifest = capsule.read()
    say(f"Captured: {printable(manifest.scenario)}")
    if manifest.oracle.failure_signature:
        say(f"Signature: {printable(manifest.oracle.failure_signature)}")
    else:
        note("there is no failure signature, so any nonzero exit reproduces the failure")
    print(printable(str(capsule.path)))
    return 0
