"""Makes a capsule of one failed test in a bundle."""

import hashlib
import re
import shlex
from pathlib import Path

from faultbox.bundle.reach import ALLOW_LIVE
from faultbox.bundle.reader import Bundle
from faultbox.capsule import manifest
from faultbox.capsule.checkout import Checkout
from faultbox.capsule.leases.place import CAPSULE_VARIABLE
from faultbox.capsule.signature import GAP, appears_in, clean_line
from faultbox.capsule.store import MANIFEST_NAME, Capsule, timestamp
from faultbox.model.errors import UsageError, did_you_mean
from faultbox.report.terminal import printable, warn

_BUNDLE_NAME = "run.fb"
# Dates, ids and absolute paths, which the same failure may spell otherwise next time.
_VARYING = re.compile(
    r"\d{4}-\d\d-\d\d[T ][\d:.]+|\b(?:0x)?[0-9a-f]{8}[0-9a-f-]*|(?<![\w.])/[^\s\"']+"
    r"|\b(?:duration_ms|seq|pid) ?= ?\"?\d+"
)


def capture(file: str, test: str | None, output: str | None, allow_live: bool) -> Capsule:
    bundle = Bundle.open(file)
    if bundle.path.is_dir():
        raise UsageError(f"{file} is an extracted bundle", "Name the .fb file.")
    bundle.check_replayable()
    recorded = bundle.recorded_tests()
    failed = [name for name, each in recorded.items() if each.outcome.is_failure]
    name = _choose(failed, test, file)
    with bundle.path.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
    identity = hashlib.sha256(f"{digest}\0{name}".encode()).hexdigest()
    slug = re.sub(r"[^A-Za-z0-9_]+", "-", name).strip("-")[:80]
    folder = Path(output or f"capsules/{slug}-{identity[:8]}")
    command = f'faultbox replay "${CAPSULE_VARIABLE}/{_BUNDLE_NAME}" --test {shlex.quote(name)}'
    capsule = Capsule(folder / MANIFEST_NAME)
    # A second capture keeps what may have been edited by hand.
    earlier = capsule.read() if capsule.path.exists() else None
    command = earlier.replay.command if earlier else command
    command += f" {ALLOW_LIVE}" if allow_live and ALLOW_LIVE not in command else ""
    document = {
        "capsule_version": manifest.CAPSULE_VERSION,
        "capsule_id": f"sha256:{identity}",
        "class": manifest.BUNDLE_CLASS,
        "class_version": manifest.CLASS_VERSION,
        "scenario": f"{name} fails with seed {recorded[name].seed}",
        "source": {
            "kind": "faultbox_bundle",
            "run_id": bundle.manifest.run_id,
            "bundle": _BUNDLE_NAME,
            "test": name,
            "spec": (earlier and earlier.source.spec) or _spec_in_checkout(bundle),
            "conclusion": recorded[name].outcome.value,
            "captured_at": timestamp(),
        },
        "inputs": {"bundle_digest": f"sha256:{digest}"},
        "oracle": {
            "type": "deterministic_rerun",
            "success_condition": "the test fails again for the recorded reason",
            "failure_signature": signature_of(recorded[name].reason),
        },
        "replay": {
            "command": command,
            "command_mode": "shell",
            "required_quality": manifest.DEFAULT_QUALITY,
        },
        "cost": {
            "max_wall_time_sec": (earlier.cost if earlier else manifest.Cost()).max_wall_time_sec
        },
        "replays": [],
    }
    capsule.capture(document, {_BUNDLE_NAME: bundle.path})
    return capsule


def signature_of(reason: str) -> str | None:
    """The reason's first line as the terminal shows it, with gaps for what varies."""
    line = printable(reason.strip().partition("\n")[0])
    signature = clean_line(_VARYING.sub(GAP, line))
    return signature if appears_in(signature, line.encode()) else None


def _choose(failed: list[str], wanted: str | None, file: str) -> str:
    if not failed:
        raise UsageError(f"no test failed in {file}", "A capsule holds a failure.")
    found = failed
    if wanted is not None:
        spellings = (wanted, f"test_{wanted}")
        found = [name for name in failed if name in spellings]
        found = found or [name for name in failed if name.partition("[")[0] in spellings]
        if not found:
            raise UsageError(f'{file} has no failed test "{wanted}"', did_you_mean(wanted, failed))
    if len(found) > 1:
        raise UsageError(
            "\n  ".join([f"{len(found)} tests failed in {file}:", *found]), "Pick one with --test."
        )
    return found[0]


def _spec_in_checkout(bundle: Bundle) -> str:
    """The bundle may come from another machine, so the longest ending of its path counts."""
    root = Checkout.find().root
    parts = Path(bundle.manifest.source_root.lstrip("/"), bundle.manifest.spec_root).parts
    for start in range(len(parts)):
        ending = Path(*parts[start:])
        if ".." not in ending.parts and (root / ending).is_file():
            return str(ending)
    warn(f"{root} has no {parts[-1]} where the bundle had it\n`capsule check` needs source.spec.")
    return ""
