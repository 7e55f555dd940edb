"""manifest.json: its shape, and how it is built and parsed."""

import json
import uuid
from collections import Counter
from datetime import UTC
from pathlib import Path
from typing import Any

import msgspec

from faultbox import __version__
from faultbox.bundle.masking import Masker
from faultbox.model.errors import BundleError
from faultbox.model.results import Outcome, RunOptions, RunResult, TestResult
from faultbox.model.suite import Suite

SCHEMA_VERSION = 1


class ManifestTest(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    # Text, so that a bundle with an outcome from a later version can still be inspected.
    outcome: str
    duration_ms: int | None = None
    seed: int | None = None
    reason: str = ""


class GetenvAnswer(msgspec.Struct, frozen=True, omit_defaults=True):
    # None for a variable that was not set.
    value: str | None
    masked: bool = False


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


def build_manifest(run: RunResult, suite: Suite, source_root: Path, masker: Masker) -> Manifest:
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
        tests=[_row(test, masker) for test in run.tests],
        summary=_summary(run),
    )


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


def _summary(run: RunResult) -> dict[str, int]:
    exact = Counter(test.verdict.outcome for test in run.tests)
    always = (Outcome.PASSED, Outcome.FAILED, Outcome.ERRORED)
    return {
        "total": len(run.tests),
        **{outcome.value: run.count(outcome) for outcome in always},
        **{outcome.value: count for outcome, count in exact.items() if outcome not in always},
    }
