"""One machine's share of a run."""

import msgspec


class Shard(msgspec.Struct, frozen=True):
    # From 1 to `count`.
    index: int
    count: int
    # Of the plan and of which leaves were selected from it: the same in every shard.
    plan_digest: str
    # How many leaves the shards have between them.
    total: int
    # Every `count`th of those. A leaf may split further as it runs.
    leaves: tuple[str, ...]
    # `--runs` and `--explore`.
    runs: int | None = None
    explore: str | None = None

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"
