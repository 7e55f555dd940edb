"""Makes one bundle of a run's shards."""

import hashlib
import tempfile
import uuid
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from faultbox.bundle.compression import Compression
from faultbox.bundle.destination import check_distinct, reserve_destination, writing
from faultbox.bundle.environment import differences
from faultbox.bundle.manifest import Manifest, MergedShard, manifest_document, summary_of
from faultbox.bundle.packing import Tar, json_bytes, write_archive
from faultbox.bundle.reader import Bundle
from faultbox.bundle.replay_script import replay_script
from faultbox.bundle.shard_set import ShardSet, foreign_shard
from faultbox.bundle.trace_merge import merge_traces
from faultbox.model.results import Outcome


class Merged(msgspec.Struct, frozen=True):
    path: Path
    manifest: Manifest
    # By test, for those that did not pass.
    replay_lines: dict[str, str]
    warnings: list[str]


def merge_shards(shards: ShardSet, wanted: str, compression: Compression) -> Merged:
    manifest, now = _manifest(shards), datetime.now(UTC)
    with (
        reserve_destination(wanted, manifest.seed, now) as reserved,
        writing(reserved.path),
        # Beside the result: the temporary folder may be in memory.
        tempfile.TemporaryDirectory(prefix=".faultbox-", dir=reserved.path.parent) as folder,
    ):
        check_distinct({"--bundle": reserved.path}, [part.bundle.path for part in shards.parts])
        trace = Path(folder, "trace.json")
        replay_lines = merge_traces(shards, trace, reserved.path)

        def fill(tar: Tar) -> list[str]:
            tar.add("manifest.json", json_bytes(manifest_document(manifest)))
            tar.add("env.json", json_bytes(_environment(shards)))
            tar.add_file("trace.json", trace, 0o644)
            tar.add("replay.sh", replay_script(reserved.path.name, manifest), 0o755)
            _add_files(tar, shards, Path(folder, "member"))
            return _drift(shards)

        written = write_archive(reserved.path, now, compression, reserved.overwrite, fill)
    return Merged(written.path, manifest, replay_lines, written.warnings)


def _manifest(shards: ShardSet) -> Manifest:
    manifests = [part.bundle.manifest for part in shards.parts]
    return msgspec.structs.replace(
        shards.widest.manifest,
        run_id=uuid.uuid4().hex,
        created_at=min(each.created_at for each in manifests),
        seed=manifests[0].seed,
        getenv=shards.getenv,
        tests=shards.tests,
        summary=summary_of([Outcome(row.outcome) for row in shards.tests]),
        shard=None,
        merged_from=[MergedShard(each.run_id, each.seed, each.source_root) for each in manifests],
    )


def _environment(shards: ShardSet) -> dict[str, object]:
    """That of the shard whose folders the manifest names, with every shard's gaps."""
    environment = shards.widest.environment
    found = (part.bundle.environment.get("detection", {}) for part in shards.parts)
    if gaps := list(dict.fromkeys(gap for each in found for gap in each.get("gaps", ()))):
        return environment | {"detection": environment.get("detection", {}) | {"gaps": gaps}}
    return environment


def _drift(shards: ShardSet) -> list[str]:
    return [
        f"shard {part.shard} ran in another environment than {shards.widest.path}: {difference}"
        for part in shards.parts
        for difference in differences(shards.widest.environment, part.bundle.environment)
    ]


def _add_files(tar: Tar, shards: ShardSet, spool: Path) -> None:
    """The plan, the spec and the logs. What several shards hold must be the same in all."""
    added: dict[str, tuple[bytes, Bundle]] = {}
    for part in shards.parts:
        spec = shards.spec_folder(part)
        for member, content in part.bundle.entries():
            top, _, inside = member.name.partition("/")
            if top not in ("plan.json", "spec", "services"):
                continue
            name = str(spec / inside) if top == "spec" else member.name
            digest = hashlib.sha256(bytes([member.is_folder]))
            with spool.open("wb") as file:
                for chunk in content:
                    digest.update(chunk)
                    file.write(chunk)
            if name in added:
                if added[name][0] != digest.digest():
                    raise foreign_shard(part.bundle, added[name][1], f"its {name} differs")
                continue
            added[name] = digest.digest(), part.bundle
            if member.is_folder:
                tar.add_folder(name)
            else:
                tar.add_file(name, spool, member.mode)
