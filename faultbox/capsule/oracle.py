"""Judges a replay by its exit code and the end of its output."""

import re
from typing import NamedTuple

from faultbox.capsule.manifest import BUNDLE_CLASS, Manifest
from faultbox.capsule.signature import appears_in
from faultbox.model.results import ExitCode, ReplayLabel

TAIL_BYTES = 256 << 10
_SHELL_COMPLAINTS = {126: "could not execute a command", 127: "did not find a command"}
_LABEL_LINE = re.compile(rf"^  replay: ({'|'.join(ReplayLabel)})$".encode(), re.MULTILINE)


class Judgement(NamedTuple):
    outcome: ReplayLabel
    note: str


def judge(manifest: Manifest, code: int, tail: bytes) -> Judgement:
    signature = manifest.oracle.failure_signature
    seen = bool(signature and appears_in(signature, tail))
    if code in _SHELL_COMPLAINTS and not seen:
        return Judgement(ReplayLabel.ENVIRONMENT, f"the shell {_SHELL_COMPLAINTS[code]}")
    if manifest.capsule_class == BUNDLE_CLASS and (settled := _by_label(code, tail)):
        return settled
    if code == 0 and seen:
        note = "the command exited 0, yet printed the signature: a pipe or a ; may hide its status"
        return Judgement(ReplayLabel.PASS, note)
    if code == 0:
        return Judgement(ReplayLabel.PASS, "the command passed, so the failure did not come back")
    if not signature:
        return Judgement(ReplayLabel.REPRODUCED, "the command failed; there is no signature")
    if seen:
        return Judgement(ReplayLabel.REPRODUCED, "the command failed with the captured signature")
    return Judgement(
        ReplayLabel.NEW, f"the last {TAIL_BYTES >> 10} KiB of output lack the captured signature"
    )


def _by_label(code: int, tail: bytes) -> Judgement | None:
    """None when `faultbox replay` says "passed" or "reproduced", and its exit code agrees."""
    labels = _LABEL_LINE.findall(tail)
    label = ReplayLabel(labels[-1].decode()) if labels else None
    if code == ExitCode.UNABLE:
        return Judgement(ReplayLabel.ENVIRONMENT, "faultbox replay could not run the test")
    if label is ReplayLabel.NEW:
        return Judgement(label, "the test failed in another way")
    if (label, code) in ((ReplayLabel.PASS, 0), (ReplayLabel.REPRODUCED, ExitCode.FAILED)):
        return None
    return Judgement(ReplayLabel.ENVIRONMENT, "faultbox replay gave no verdict on the test")
