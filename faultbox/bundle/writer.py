"""What goes into a run's bundle."""

import hashlib
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from faultbox.bundle import limits
from faultbox.bundle.compression import Compression
from faultbox.bundle.manifest import build_manifest, manifest_document
from faultbox.bundle.masking import Masker
from faultbox.bundle.packing import Tar, WrittenBundle, json_bytes, write_archive
from faultbox.bundle.plan import plan_json
from faultbox.bundle.replay_script import replay_script
from faultbox.bundle.snapshot import Snapshot, common_folder
from faultbox.model.results import RunResult
from faultbox.model.suite import Suite

_UNSAFE_IN_NAME = re.compile(r"^\.|[^\w.,=+\[\]-]")
_LONGEST_NAME = 200


def write_bundle(
    destination: Path,
    run: RunResult,
    suite: Suite,
    *,
    environment: dict[str, Any],
    trace: Path,
    masker: Masker,
    snapshot: Snapshot,
    compression: Compression = "gzip",
    overwrite: bool = False,
) -> WrittenBundle:
    """`trace` is a file from `write_trace`; `reserve_destination` gives the name for both."""
    root = common_folder([suite.path, *suite.files, *snapshot.files], snapshot.folders)
    manifest = build_manifest(run, suite, root, masker)

    def fill(tar: Tar) -> list[str]:
        tar.add("manifest.json", json_bytes(manifest_document(manifest)))
        tar.add("env.json", json_bytes(masker.values(environment)))
        tar.add_file("trace.json", trace, 0o644)
        tar.add("plan.json", plan_json(suite))
        tar.add("replay.sh", replay_script(destination.name, manifest), 0o755)
        about_spec = _add_spec(tar, root, suite, snapshot, masker)
        return [*snapshot.warnings, *about_spec, *_add_logs(tar, run, masker)]

    return write_archive(destination, run.started_at, compression, overwrite, fill)


def _add_spec(tar: Tar, root: Path, suite: Suite, snapshot: Snapshot, masker: Masker) -> list[str]:
    files = {*suite.files, *snapshot.files}
    with_secrets = []
    for path in sorted(files, key=lambda path: (path != suite.path, path)):
        name = f"spec/{path.relative_to(root)}"
        copy = snapshot.files.get(path)
        mode = copy.stat().st_mode & 0o777 if copy else 0o644
        if copy and path not in suite.files:
            tar.add_file(name, copy, mode)
            content = _start_of_text(copy)
        else:
            content = suite.files[path]
            tar.add(name, content, mode)
        if masker.raw(content) != content:
            with_secrets.append(name)
    for folder in sorted(snapshot.folders - {parent for file in files for parent in file.parents}):
        tar.add_folder(f"spec/{folder.relative_to(root)}")
    return [
        f"{name} holds a secret, and spec/ is not masked; read it with getenv() instead"
        for name in with_secrets
    ]


def _start_of_text(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(limits.MIB)
    return b"" if b"\0" in start else start


def _add_logs(tar: Tar, run: RunResult, masker: Masker) -> list[str]:
    warnings = []
    runs: Counter[str] = Counter()
    for test in run.tests:
        runs[test.name] += 1
        folder = one_name(test.name) + (f"~{runs[test.name]}" if runs[test.name] > 1 else "")
        for log in test.logs:
            name = f"services/{folder}/{one_name(log.service)}.{log.stream}"
            try:
                # Whole, so that no secret straddles two reads. The runner caps a log's size.
                content = log.path.read_bytes()
            except OSError as error:
                warnings.append(f"{name} is not in the bundle: {error.strerror}")
            else:
                tar.add(name, masker.raw(content))
    return warnings


def one_name(text: str) -> str:
    """Any text as a single file name. Different texts give different names."""
    name = _UNSAFE_IN_NAME.sub(lambda found: "%" + os.fsencode(found[0]).hex("%").upper(), text)
    encoded = name.encode()
    if 0 < len(encoded) <= _LONGEST_NAME:
        return name
    start = encoded[:_LONGEST_NAME].decode(errors="ignore")
    return f"{start}~{hashlib.sha256(encoded).hexdigest()[:16]}"
