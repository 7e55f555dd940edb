"""Sums up the JUnit files that a replay wrote."""

from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from xml.etree import ElementTree

import msgspec

from faultbox.model.errors import UsageError

_NAMES_KEPT = 20


class Summary(msgspec.Struct):
    tests: int = 0
    failures: int = 0
    errors: int = 0
    skipped: int = 0
    failed: list[str] = []
    # A sentence for each file that is missing or damaged.
    unread: list[str] = []

    def __str__(self) -> str:
        return (
            f"{self.tests} tests, {self.failures} failures, "
            f"{self.errors} errors, {self.skipped} skipped"
        )


def junit_paths(values: Sequence[str]) -> list[str]:
    paths = [PurePosixPath(part.strip()) for value in values for part in value.split(",")]
    for path in paths:
        if path.is_absolute() or ".." in path.parts or not path.parts:
            raise UsageError(
                f'--junit "{path}" is not a file inside the lease',
                "Give paths from the top of the checkout, joined with commas.",
            )
    return list(dict.fromkeys(map(str, paths)))


def summarize(paths: Sequence[str], read: Callable[[str], bytes | None]) -> Summary:
    summary = Summary()
    for path in paths:
        try:
            _add(summary, read(path))
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            summary.unread.append(f"{path}: {error}")
    del summary.failed[_NAMES_KEPT:]
    return summary


def _add(summary: Summary, content: bytes | None) -> None:
    if content is None:
        raise ValueError("the command did not write it")
    root = ElementTree.fromstring(content)
    if root.tag not in ("testsuites", "testsuite"):
        raise ValueError("it is not a JUnit report")
    for case in root.iter("testcase"):
        marks = {child.tag for child in case}
        summary.tests += 1
        summary.failures += "failure" in marks
        summary.errors += "error" in marks
        summary.skipped += "skipped" in marks
        if marks & {"failure", "error"}:
            summary.failed.append(".".join(filter(None, map(case.get, ("classname", "name")))))
