"""faultbox lock"""


def lock(spec: str = "faultbox.star", *, check: bool = False) -> int:
    """Pin the digests of a spec's images and programs in faultbox.lock, beside the spec.

    Args:
        spec: The spec file, or a folder that holds faultbox.star.
        check: Write nothing, and exit with 2 if the lock is missing or out of date.

    Example:
        faultbox lock --check
    """
    from faultbox.bundle.lock import read_lock, write_lock
    from faultbox.cli.drift import differences, lock_path, relock_advice
    from faultbox.cli.opening import open_spec
    from faultbox.model.results import ExitCode
    from faultbox.report.terminal import indented, printable, say
    from faultbox.run.installed import current_lock

    suite = open_spec(spec).suite
    path = lock_path(suite)
    locked, shown = read_lock(path), printable(str(path))
    if check and locked is None:
        say(f"{shown} does not exist.\n{printable(relock_advice(suite))}")
        return ExitCode.FAILED
    current = current_lock(suite)
    if check and locked and (found := differences(locked, current)):
        say(f"{shown} is out of date:")
        say("\n".join(map(indented, found)))
        say(printable(relock_advice(suite)))
        return ExitCode.FAILED
    if check or locked == current:
        say(f"{shown} is up to date")
    else:
        write_lock(path, current)
        images, programs = len(current.images), len(current.binaries or {})
        say(f"Pinned {images} image(s) and {programs} program(s) in {shown}")
    return 0
