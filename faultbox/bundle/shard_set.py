"""Proves that some bundles are all the shards of one run, and puts their tests in order."""

from collections import Counter, deque
from collections.abc import Sequence
from pathlib import PurePosixPath

import msgspec

from faultbox.bundle.manifest import GetenvAnswer, ManifestTest
from faultbox.bundle.reader import Bundle
from faultbox.model.errors import BundleError
from faultbox.model.leaves import Leaf
from faultbox.model.results import Outcome
from faultbox.model.shards import Shard

_MOST_LISTED = 10


class Part(msgspec.Struct, frozen=True):
    bundle: Bundle
    shard: Shard


class ShardSet:
    def __init__(self, bundles: Sequence[Bundle]) -> None:
        self.parts = sorted(map(_part, bundles), key=lambda part: part.shard.index)
        for part in self.parts:
            _check_alike(self.parts[0], part)
        self._check_complete()
        self.getenv = self._agreed_getenv()
        self.tests = self._in_plan_order()
        # spec/ starts higher in a shard whose tests read a file further up.
        self.widest = max(self.parts, key=lambda part: len(_root_spec(part))).bundle

    def spec_folder(self, part: Part) -> PurePosixPath:
        """Where a shard's spec/ lies in the merged bundle."""
        whole, own = PurePosixPath(self.widest.manifest.spec_root).parts, _root_spec(part)
        if ".." in whole or whole[-len(own) :] != own:
            raise foreign_shard(part.bundle, self.widest, "its spec's files are laid out otherwise")
        return PurePosixPath("spec", *whole[: -len(own)])

    def _check_complete(self) -> None:
        seen: dict[int, Part] = {}
        for part in self.parts:
            if (earlier := seen.setdefault(part.shard.index, part)) is not part:
                raise BundleError(
                    f"shard {part.shard} is given twice: {earlier.bundle.path} and "
                    f"{part.bundle.path}",
                    "Name each shard's bundle once.",
                )
        count = self.parts[0].shard.count
        if absent := count - len(seen):
            near = range(1, min(count, len(seen) + _MOST_LISTED) + 1)
            listed = [f"{index}/{count}" for index in near if index not in seen]
            more = ", ..." if absent > len(listed) else ""
            raise BundleError(
                f"{absent} of {count} shards missing: {', '.join(listed)}{more}",
                "Give the bundle of every shard, the empty ones too.",
            )

    def _agreed_getenv(self) -> dict[str, GetenvAnswer]:
        first: dict[str, Bundle] = {}
        for part in self.parts:
            for name, answer in part.bundle.manifest.getenv.items():
                if first.setdefault(name, part.bundle).manifest.getenv[name] != answer:
                    why = f'getenv("{name}") had another answer'
                    raise foreign_shard(part.bundle, first[name], why)
        return {name: bundle.manifest.getenv[name] for name, bundle in first.items()}

    def _in_plan_order(self) -> list[ManifestTest]:
        placed: list[tuple[int, ManifestTest]] = []
        for part in self.parts:
            shard, rows = part.shard, deque(part.bundle.manifest.tests)
            positions = range(shard.index - 1, shard.total, shard.count)
            if len(positions) != len(shard.leaves):
                raise _incomplete(part, "it lists the wrong number of leaves")
            for position, name in zip(positions, shard.leaves, strict=True):
                if not rows or not _descends(rows[0].name, name):
                    raise _incomplete(part, f"it has no result for {name}")
                while rows and _descends(rows[0].name, name):
                    placed.append((position, rows.popleft()))
            if rows:
                raise _incomplete(part, f"{rows[0].name} is not in its share")
        for name, times in Counter(row.name for _, row in placed).items():
            if times > 1:
                raise BundleError(f"the shards hold {name} {times} times", "Select it only once.")
        return [row for _, row in sorted(placed, key=lambda each: each[0])]


def foreign_shard(bundle: Bundle, other: Bundle, why: str) -> BundleError:
    return BundleError(
        f"{bundle.path} is not from the same run as {other.path}: {why}",
        "Run every shard on the same spec and programs, with the same flags and variables.",
    )


def _part(bundle: Bundle) -> Part:
    if (shard := bundle.manifest.shard) is None or not 1 <= shard.index <= shard.count:
        raise BundleError(
            f"{bundle.path} is not a shard", "Merge the bundles of `faultbox test --shard K/N`."
        )
    bundle.check_replayable()
    part = Part(bundle, shard)
    for row in bundle.manifest.tests:
        if row.outcome not in tuple(Outcome):
            raise _incomplete(part, f'{row.name} has the unknown outcome "{row.outcome}"')
    return part


def _check_alike(first: Part, part: Part) -> None:
    def traits(of: Part) -> dict[str, object]:
        manifest, shard = of.bundle.manifest, of.shard
        return {
            "another version of Faultbox wrote it": manifest.faultbox_version,
            "it is one of another number of shards": shard.count,
            "it has another plan or --test selection": (shard.plan_digest, shard.total),
            "it ran with other options": (manifest.options, shard.runs, shard.explore),
        }

    expected = traits(first)
    for why, value in traits(part).items():
        if value != expected[why]:
            raise foreign_shard(part.bundle, first.bundle, why)


def _descends(name: str, ancestor: str) -> bool:
    leaf, planned = Leaf.named(name), Leaf.named(ancestor)
    return leaf.test == planned.test and leaf.picks[: len(planned.picks)] == planned.picks


def _root_spec(part: Part) -> tuple[str, ...]:
    return PurePosixPath(part.bundle.manifest.spec_root).parts


def _incomplete(part: Part, why: str) -> BundleError:
    return BundleError(
        f"{part.bundle.path} is not all of shard {part.shard}: {why}", "Run that shard again."
    )
