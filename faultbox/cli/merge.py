"""faultbox merge"""

from typing import Literal

from faultbox.model.errors import UsageError


def merge(
    *shards: str, bundle: str | None = None, compression: Literal["gzip", "zstd"] = "gzip"
) -> int:
    """Make one bundle from those of `faultbox test --shard`, and exit as the whole run would.

    Args:
        shards: The bundle of every shard, in any order.
        bundle: Where to write the merged bundle.
        compression: How it is compressed.

    Example:
        faultbox merge shard-*.fb --bundle run.fb
    """
    from faultbox.bundle.merge import merge_shards
    from faultbox.bundle.reader import Bundle
    from faultbox.bundle.shard_set import ShardSet
    from faultbox.model.results import ExitCode, Outcome
    from faultbox.report.terminal import indented, printable, say, warn

    if not shards or not bundle:
        raise UsageError(
            "merge needs the shards' bundles and --bundle",
            "As in: faultbox merge shard-*.fb --bundle run.fb",
        )
    merged = merge_shards(ShardSet([Bundle.open(each) for each in shards]), bundle, compression)
    rows, counts = merged.manifest.tests, merged.manifest.summary
    say(f"Merged {len(shards)} shard(s)")
    for row in rows:
        if Outcome(row.outcome).counts_as not in (Outcome.PASSED, Outcome.HALTED):
            say(f"{row.outcome}: {printable(row.name)}\n{indented(row.reason)}")
            if row.name in merged.replay_lines:
                say(f"Replay: {printable(merged.replay_lines[row.name])}")
    others = (Outcome.ERRORED, Outcome.INCONCLUSIVE, Outcome.HALTED)
    shown = (Outcome.PASSED, Outcome.FAILED, *filter(counts.get, others))
    say("\n" + ", ".join(f"{counts[outcome]} {outcome}" for outcome in shown))
    for warning in merged.warnings:
        warn(warning)
    say(f"Bundle: {printable(str(merged.path))}")
    if counts[Outcome.FAILED] or counts[Outcome.ERRORED]:
        return ExitCode.FAILED
    return ExitCode.INCONCLUSIVE if counts.get(Outcome.INCONCLUSIVE) else ExitCode.PASSED
