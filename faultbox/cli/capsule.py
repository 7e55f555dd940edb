"""faultbox capsule"""

from collections.abc import Sequence


def from_bundle(
    file: str, *, test: str | None = None, output: str | None = None, allow_live: bool = False
) -> int:
    """Make a self-contained capsule of a failed test in a bundle, and print its manifest's path.

    Args:
        file: A .fb file.
        test: Which test, when several failed.
        output: The capsule's folder. The default is a new one under capsules/.
        allow_live: Let its replays attach to processes, call remote hosts and mount volumes.

    Example:
        faultbox capsule from-bundle run.fb --test test_disk_full
    """
    from faultbox.capsule.from_bundle import capture
    from faultbox.report.terminal import printable

    print(printable(str(capture(file, test, output, allow_live).path)))
    return 0


def replay(
    capsule: str,
    *,
    id: str | None = None,
    image: str | None = None,
    keep: bool = False,
    junit: Sequence[str] = (),
    no_sync: bool = False,
    reclaim: bool = False,
) -> int:
    """Run a capsule's command in a lease, and record the outcome. Exits 0 if the failure is back.

    Args:
        capsule: A capsule.yaml, or its folder.
        id: Use this kept lease, by its id or its slug, instead of a fresh one.
        image: Make the lease a container of this image, instead of a folder.
        keep: Keep the lease afterwards, for `faultbox lease shell` or --id.
        junit: JUnit files that the command writes, joined with commas, to sum up in the record.
        no_sync: Do not copy the checkout into the lease.
        reclaim: Take a lease that another checkout made.

    Example:
        faultbox capsule replay capsules/acme-shop-actions-123 --keep
    """
    from faultbox.capsule.junit import junit_paths
    from faultbox.capsule.replaying import Options, Replay
    from faultbox.capsule.store import Capsule
    from faultbox.model.errors import UsageError
    from faultbox.model.results import ExitCode, ReplayLabel

    if reclaim and id is None:
        raise UsageError("--reclaim needs a lease to take", "Name one with --id.")
    _check_image(image)
    options = Options(id, image, keep, not no_sync, reclaim, junit_paths(junit))
    outcome = Replay(Capsule(capsule), options).run()
    if outcome is ReplayLabel.ENVIRONMENT:
        return ExitCode.UNABLE
    return ExitCode.PASSED if outcome is ReplayLabel.REPRODUCED else ExitCode.FAILED


def inspect(capsule: str, *, json: bool = False) -> int:
    """Show a capsule's source, command, oracle, last replay and promotion.

    Args:
        capsule: A capsule.yaml, or its folder.
        json: Print the whole manifest as JSON.

    Example:
        faultbox capsule inspect capsules/acme-shop-actions-123 --json
    """
    from json import dumps

    import msgspec

    from faultbox.capsule.catalog import summary
    from faultbox.capsule.store import Capsule
    from faultbox.report.terminal import printable

    if json:
        print(dumps(msgspec.to_builtins(Capsule(capsule).document()), indent=2))
        return 0
    for label, value in summary(Capsule(capsule).read()):
        print(f"{label + ':':<13}{printable(value)}")
    return 0


def promote(capsule: str, *, regression: bool = False, note: str | None = None) -> int:
    """Mark a capsule as a regression, which `faultbox capsule check` then replays.

    Args:
        capsule: A capsule.yaml, or its folder.
        regression: Promote it as a regression replay. Required.
        note: Why it matters.

    Example:
        faultbox capsule promote capsules/acme-shop-actions-123 --regression --note "lost write"
    """
    from faultbox.capsule.store import Capsule, Document, timestamp
    from faultbox.model.errors import UsageError
    from faultbox.report.terminal import printable, say

    if not regression:
        raise UsageError("capsule promote needs --regression", "It is the one kind of promotion.")
    fields = {"regression": True, "promoted_at": timestamp()}
    fields |= {} if note is None else {"note": note}

    def mark(document: Document) -> None:
        document["promotion"] = (document.get("promotion") or {}) | fields

    opened = Capsule(capsule)
    opened.update(mark)
    say(f"Promoted: {printable(str(opened.path))}")
    return 0


def list_capsules(folder: str = "capsules") -> int:
    """List capsules with their last outcome. Exits 1 if one cannot be read.

    Args:
        folder: Where to look. The default is capsules.

    Example:
        faultbox capsule list
    """
    from faultbox.capsule.catalog import capsules_in
    from faultbox.capsule.store import CapsuleError
    from faultbox.report.table import print_table
    from faultbox.report.terminal import error

    rows, code = [], 0
    for capsule in capsules_in(folder):
        try:
            manifest = capsule.read()
        except CapsuleError as problem:
            error(problem)
            code = 1
            continue
        last = manifest.replays[-1].outcome if manifest.replays else "never replayed"
        promoted = "yes" if manifest.promotion.regression else "no"
        rows.append((str(capsule.folder), last, promoted, manifest.scenario))
    print_table(("CAPSULE", "LAST OUTCOME", "PROMOTED", "SCENARIO"), rows, "No capsules.")
    return code


def check(folder: str = "capsules", *, image: str | None = None) -> int:
    """Replay every promoted capsule against today's checkout. Exits 0 only if all of them pass.

    Args:
        folder: Where to look. The default is capsules.
        image: Replay each in a container of this image, instead of a folder.

    Example:
        faultbox capsule check
    """
    from faultbox.capsule.catalog import capsules_in
    from faultbox.capsule.replaying import Options, Replay
    from faultbox.model.errors import FaultboxError, UsageError
    from faultbox.model.results import ExitCode, ReplayLabel
    from faultbox.report.table import print_table
    from faultbox.report.terminal import error, printable, say

    _check_image(image)
    outcomes: dict[str, ReplayLabel] = {}
    for capsule in capsules_in(folder):
        name = str(capsule.folder)
        try:
            if capsule.read().promotion.regression:
                say(f"=== {printable(name)}")
                outcomes[name] = Replay(capsule, Options(image=image, todays_source=True)).run()
        except FaultboxError as problem:
            error(problem)
            outcomes[name] = ReplayLabel.ENVIRONMENT
    if not outcomes:
        raise UsageError(
            f"{folder} holds no promoted capsule, so nothing was checked",
            "Promote one with `faultbox capsule promote CAPSULE --regression`.",
        )
    say()
    print_table(("CAPSULE", "OUTCOME"), list(outcomes.items()))
    seen = set(outcomes.values())
    if seen & {ReplayLabel.REPRODUCED, ReplayLabel.NEW}:
        return ExitCode.FAILED
    return ExitCode.PASSED if seen == {ReplayLabel.PASS} else ExitCode.UNABLE


def _check_image(image: str | None) -> None:
    from faultbox.model.errors import UsageError

    if image == "":
        raise UsageError("--image is empty", "Name an image, or leave the flag out.")
