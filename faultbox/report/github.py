"""Annotations and the step summary of GitHub Actions."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from faultbox.model.errors import FaultboxError, Location
from faultbox.model.leaves import Leaf
from faultbox.model.results import Outcome, RunResult, TestResult
from faultbox.model.suite import Suite
from faultbox.report.progress import describe, details, heading_of
from faultbox.report.summary import totals
from faultbox.report.terminal import indented, printable, warn
from faultbox.report.workflow_commands import issue, on_actions

_LONGEST_TEXT = 4000
# GitHub drops a step's whole summary if it is over 1 MiB.
_MOST_LISTED = 40


def annotate_error(error: FaultboxError, spec: Path) -> None:
    if on_actions():
        _annotate(error.code, str(error), spec, error.location)


def publish(
    run: RunResult,
    suite: Suite,
    mask: Callable[[str], str],
    replay_command: Callable[[TestResult], str],
) -> None:
    if not on_actions():
        return
    declared = {test.name: test.location for test in suite.tests}
    blocks = []
    for test in run.tests:
        if test.verdict.outcome.counts_as in (Outcome.PASSED, Outcome.HALTED):
            continue
        title = mask(f"{heading_of(test)}: {test.name}")
        text = _shortened(mask("\n".join(details(test))))
        text += f"\nReplay: {mask(replay_command(test))}"
        location = test.verdict.location or declared.get(Leaf.named(test.name).test)
        _annotate(title, text, suite.path, location)
        blocks.append(f"{printable(title)}\n{indented(text)}")
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        _append(path, _summary(run, blocks, mask))


def _annotate(title: str, text: str, spec: Path, location: Location | None) -> None:
    place = {}
    if location and (file := _in_workspace(spec.parent / location.file)):
        place = {"file": printable(file), "line": str(location.line)}
    with contextlib.suppress(OSError):
        issue("error", indented(text, ""), place | {"title": printable(title)})


def _in_workspace(file: Path) -> str | None:
    workspace = os.path.realpath(os.environ.get("GITHUB_WORKSPACE") or ".")
    real = Path(os.path.realpath(file))
    return str(real.relative_to(workspace)) if real.is_relative_to(workspace) else None


def _summary(run: RunResult, blocks: list[str], mask: Callable[[str], str]) -> str:
    parts = [
        f"### Faultbox: {totals(run.outcomes)}",
        f"Seed {run.seed}, {run.duration_ms / 1000:.1f} s.",
    ]
    parts += map(_fenced, blocks[:_MOST_LISTED])
    if len(blocks) > _MOST_LISTED:
        parts.append(f"The log has {len(blocks) - _MOST_LISTED} more.")
    warnings = dict.fromkeys(
        mask(describe(each))
        for test in run.tests
        if test.verdict.outcome.counts_as is Outcome.PASSED
        for each in test.diagnostics
        if each.level == "warning"
    )
    if warnings:
        parts += ["Warnings of the tests that passed:", _fenced(_shortened("\n".join(warnings)))]
    return "\n" + "\n\n".join(parts) + "\n"


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}... (see the log)"


def _fenced(text: str) -> str:
    """Nothing in a code block is markup, and only a fence as long as its own ends it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{indented(text, '')}\n{fence}"


def _append(path: str, summary: str) -> None:
    try:
        with open(path, "a", encoding="utf-8") as file:
            file.write(summary)
    except OSError as error:
        warn(f"cannot add to GITHUB_STEP_SUMMARY ({path}): {error.strerror}")
