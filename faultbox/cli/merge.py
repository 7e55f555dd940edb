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
    from faultbox.model.results import Outcome, exit_code_of
    from faultbox.report.summary import totals
    from faultbox.report.terminal import indented, printable, say, warn

    if not shards or not bundle:
        raise UsageError(
            "merge needs the shards' bundles and --bundle",
            "As in: faultbox merge shard-*.fb --bundle run.fb",
        )
    merged = merge_shards(ShardSet([Bundle.open(each) for each in shards]), bundle, compression)
    rows = merged.manifest.tests
    outcomes = [Outcome(row.outcome) for row in rows]
    say(f"Merged {len(shards)} shard(s)")
    for row, outcome in zip(rows, outcomes, strict=True):
        if outcome.counts_as not in (Outcome.PASSED, Outcome.HALTED):
            say(f"{row.outcome}: {printable(row.name)}\n{indented(row.reason)}")
            if row.name in merged.replay_lines:
                say(f"Replay: {printable(merged.replay_lines[row.name])}")
    say("\n" + totals(outcomes))
    for warning in merged.warnings:
        warn(warning)
    say(f"Bundle: {printable(str(merged.path))}")
    return exit_code_of(outcomes)
