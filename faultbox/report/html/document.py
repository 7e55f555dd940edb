"""The data that the page's scripts draw."""

import posixpath
import re
import shlex
from collections import Counter
from typing import Any

import msgspec

from faultbox import __version__
from faultbox.model.results import Outcome
from faultbox.report.html.contents import Contents, Log, TestContents, Verdict
from faultbox.report.html.matrix import cells_by_name
from faultbox.report.html.timeline import clipped, timeline

_LINES_BEFORE = 6
_LINES_AFTER = 2
_LONGEST_SPEC_LINE = 400


class Detail(msgspec.Struct, frozen=True):
    """How much is shown. None is no limit."""

    summary: bool = False
    longest_field: int | None = None
    log_bytes: int | None = None


def document(contents: Contents, detail: Detail) -> dict[str, Any]:
    bundle, manifest = contents.bundle, contents.bundle.manifest
    tests = [_test(contents, test, detail) for test in contents.tests]
    guessed = {} if any(test["cell"] for test in tests) else cells_by_name(t["name"] for t in tests)
    runs: Counter[str] = Counter()
    for test in tests:
        name = test["name"]
        runs[name] += 1
        test["id"] = name if runs[name] == 1 else f"{name}~{runs[name]}"
        test["cell"] = test["cell"] or guessed.get(name)
    return {
        "bundle": bundle.path.absolute().name,
        "spec": manifest.spec_root,
        # As text, since JavaScript would round a large number.
        "seed": str(manifest.seed),
        "created_at": manifest.created_at,
        "run_id": manifest.run_id,
        "flags": manifest.options.flags(),
        "made_by": __version__,
        "version_warning": bundle.version_warning(),
        "environment": {"faultbox_version": manifest.faultbox_version, **bundle.environment},
        "contract": contents.contract,
        "summary_only": detail.summary,
        "logs": [_log(log, detail) for log in contents.logs],
        "tests": tests,
    }


def counts_as(outcome: str) -> str:
    """An outcome from a later version is never shown as a pass."""
    return Outcome(outcome).counts_as if outcome in tuple(Outcome) else Outcome.INCONCLUSIVE


def _test(contents: Contents, test: TestContents, detail: Detail) -> dict[str, Any]:
    row, verdict = test.row, test.verdict
    reason = verdict.reason or row.reason
    longest_reason = detail.longest_field and 8 * detail.longest_field
    assertion = verdict.assertion and {
        key: clipped(str(value), longest_reason)
        for key, value in msgspec.structs.asdict(verdict.assertion).items()
    }
    return {
        "name": row.name,
        "outcome": row.outcome,
        "counts_as": counts_as(row.outcome),
        "duration_ms": row.duration_ms,
        "seed": str(contents.bundle.manifest.seed if row.seed is None else row.seed),
        "runs": verdict.runs,
        "cell": verdict.cell and [verdict.cell.get("scenario", ""), verdict.cell.get("fault", "")],
        "reason": clipped(reason, longest_reason),
        "assertion": assertion,
        "assertions": verdict.assertions,
        "source": _source(contents, verdict),
        "replay": _replay_line(contents.bundle.path.absolute().name, verdict),
        "faults": verdict.faults,
        "diagnostics": verdict.diagnostics,
        "telemetry": verdict.telemetry,
        "logs": [_log(log, detail) for log in test.logs],
        **timeline(test.kept, row.outcome, reason, detail.summary, detail.longest_field),
    }


def _replay_line(bundle: str, verdict: Verdict) -> str:
    """Built anew: the bundle may have moved, and a command from a stranger is not for pasting."""
    words = ["faultbox", "replay", f"./{bundle}" if bundle.startswith("-") else bundle]
    words += ["--test", verdict.name]
    if seed := re.search(r" --seed (\d+)(?: --[\w=-]+)*$", verdict.replay_command):
        words += ["--seed", seed[1]]
    if "--allow-live" in verdict.replay_command.split():
        words.append("--allow-live")
    return shlex.join(words)


def _source(contents: Contents, verdict: Verdict) -> dict[str, Any] | None:
    place = verdict if verdict.file else verdict.assertion
    if not place or not place.file:
        return None
    folder = posixpath.dirname(contents.bundle.manifest.spec_root)
    raw = contents.sources.get(posixpath.normpath(posixpath.join("spec", folder, place.file)), b"")
    lines = [line.decode("utf-8-sig", "replace") for line in raw.splitlines()]
    first = max(1, place.line - _LINES_BEFORE)
    shown = lines[first - 1 : place.line + _LINES_AFTER] if 0 < place.line <= len(lines) else []
    while shown and not shown[-1].strip():
        shown.pop()
    return {
        "file": place.file,
        "line": place.line,
        "first": first,
        "lines": [clipped(line, _LONGEST_SPEC_LINE) for line in shown],
    }


def _log(log: Log, detail: Detail) -> dict[str, Any]:
    most = 0 if detail.summary else detail.log_bytes
    tail = log.tail if most is None else log.tail[max(0, len(log.tail) - most) :]
    if len(tail) < log.size:
        tail = tail.partition(b"\n")[2] or tail
    text = tail.decode("utf-8-sig", "backslashreplace").replace("\r\n", "\n")
    return {"name": log.name, "size": log.size, "left_out": log.size - len(tail), "text": text}
