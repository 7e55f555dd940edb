"""manifest.json: its shape, and how it is built and parsed."""

import json
import uuid
from collections import Counter
from collections.abc import Sequence
from datetime import UTC
from pathlib import Path
from typing import Any

import msgspec

from faultbox import __version__
from faultbox.bundle.masking import Masker
from faultbox.bundle.plan import matrix_cells
from faultbox.model.errors import BundleError
from faultbox.model.leaves import Leaf
from faultbox.model.results import Outcome, RunOptions, RunResult, TestResult
from faultbox.model.shards import Shard
from faultbox.model.suite import Suite

SCHEMA_VERSION = 1


class ManifestTest(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    # Text, so that a bundle with an outcome from a later version can still be inspected.
    outcome: str
    duration_ms: int | None = None
    seed: int | None = None
    reason: str = ""
    # The scenario and the fault, for a cell of a fault matrix.
    cell: dict[str, str] | None = None


class GetenvAnswer(msgspec.Struct, frozen=True, omit_defaults=True):
    # None for a variable that was not set.
    value: str | None
    masked: bool = False


class MergedShard(msgspec.Struct, frozen=True):
    run_id: str
    seed: int
    source_root: str


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    schema_version: int
    faultbox_version: str
    run_id: str = ""
    created_at: str = ""
    seed: int
    # The root spec's path inside spec/.
    spec_root: str = ""
    # The absolute folder that spec/ is a copy of.
    source_root: str = ""
    options: RunOptions = RunOptions()
    getenv: dict[str, GetenvAnswer] = {}
    tests: list[ManifestTest] = []
    summary: dict[str, int] = {}
    shard: Shard | None = None
    # In a merged bundle, by shard.
    merged_from: list[MergedShard] = []


def build_manifest(run: RunResult, suite: Suite, source_root: Path, masker: Masker) -> Manifest:
    cells = matrix_cells(suite)
    return Manifest(
        schema_version=SCHEMA_VERSION,
        faultbox_version=__version__,
        run_id=uuid.uuid4().hex,
        created_at=f"{run.started_at.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}",
        seed=run.seed,
        spec_root=str(suite.path.relative_to(source_root)),
        source_root=str(source_root),
        options=run.options,
        getenv={name: _answer(value, masker) for name, value in suite.getenv.items()},
        tests=[
            msgspec.structs.replace(_row(test, masker), **cells.get(Leaf.named(test.name).test, {}))
            for test in run.tests
        ],
        summary=summary_of([test.verdict.outcome for test in run.tests]),
        shard=run.shard,
    )


def manifest_document(manifest: Manifest) -> dict[str, Any]:
    """Only a shard, or a merged bundle, has the key that says so."""
    keys = msgspec.to_builtins(manifest).items()
    return {key: value for key, value in keys if value or key not in ("shard", "merged_from")}


def parse_manifest(document: dict[str, Any], bundle: Path) -> Manifest:
    if "schema_version" not in document:
        raise BundleError(
            f"{bundle} is not a Faultbox bundle: its manifest.json has no schema_version",
            "Name a .fb file that `faultbox test` wrote.",
        )
    if document["schema_version"] != SCHEMA_VERSION:
        raise BundleError(
            f"{bundle} has the unknown schema_version {json.dumps(document['schema_version'])}; "
            f"Faultbox {__version__} reads {SCHEMA_VERSION}",
            "Open it with the version of Faultbox that wrote it.",
        )
    present = {key: value for key, value in document.items() if value is not None}
    try:
        return msgspec.convert(present, Manifest)
    except ValueError as error:
        raise BundleError(f"{bundle} has an invalid manifest.json: {error}") from error


def _answer(value: str | None, masker: Masker) -> GetenvAnswer:
    shown = value and masker.text(value)
    return GetenvAnswer(shown, masked=shown != value)


def _row(test: TestResult, masker: Masker) -> ManifestTest:
    verdict = test.verdict
    reason = masker.text(verdict.reason)
    return ManifestTest(test.name, verdict.outcome.value, test.duration_ms, test.seed, reason)


def summary_of(outcomes: Sequence[Outcome]) -> dict[str, int]:
    exact, broad = Counter(outcomes), Counter(outcome.counts_as for outcome in outcomes)
    always = (Outcome.PASSED, Outcome.FAILED, Outcome.ERRORED)
    return {
        "total": len(outcomes),
        **{outcome.value: broad[outcome] for outcome in always},
        **{outcome.value: count for outcome, count in exact.items() if outcome not in always},
    }
