"""Finds the capsules under a folder, and describes them."""

import os
from pathlib import Path

from faultbox.capsule.manifest import Manifest
from faultbox.capsule.store import MANIFEST_NAME, Capsule, CapsuleError


def capsules_in(folder: str) -> list[Capsule]:
    """A folder that cannot be read is an error, since it may hide a regression."""
    if os.path.isfile(folder):
        return [Capsule(folder)]

    def refuse(error: OSError) -> None:
        fix = "Name the folder that holds the capsules."
        raise CapsuleError(f"cannot read {error.filename}: {error.strerror}", fix)

    found, seen = [], set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
        elif MANIFEST_NAME in files:
            found.append(Capsule(Path(parent, MANIFEST_NAME)))
        seen.add(real)
        folders.sort()
    return found


def summary(manifest: Manifest) -> list[tuple[str, str]]:
    source, promotion = manifest.source, manifest.promotion
    last = "none"
    if manifest.replays:
        record = manifest.replays[-1]
        code = "" if record.exit_code is None else f", exit code {record.exit_code}"
        last = f"{record.outcome} at {record.at}{code}, {record.duration_ms} ms: {record.note}"
    promoted = f"regression, since {promotion.promoted_at}" if promotion.regression else "no"
    rows = [
        ("Capsule", manifest.capsule_id),
        ("Class", manifest.capsule_class),
        ("Scenario", manifest.scenario),
        ("Source", source.run_url or source.bundle or f"{source.repo} {source.run_id}".strip()),
        ("Job", source.job_name),
        ("Step", source.failed_step),
        ("Commit", source.head_sha),
        ("Test", source.test),
        ("Spec", source.spec),
        ("Command", manifest.replay.command),
        ("Quality", manifest.replay.required_quality),
        ("Oracle", manifest.oracle.type),
        ("Signature", manifest.oracle.failure_signature or "none"),
        ("Replays", str(len(manifest.replays))),
        ("Last replay", last),
        ("Promoted", promoted),
        ("Note", promotion.note),
    ]
    return [(label, value) for label, value in rows if value]
