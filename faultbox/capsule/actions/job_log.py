"""Finds the failed step in a job's log, and separates its output from the runner's own lines."""

import os
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import IO

import msgspec

from faultbox.capsule.signature import plain

_TIME = r"\ufeff?(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.\d+)?Z ?"
# `gh run view --log` puts a job and a step before the time.
_PREFIX = re.compile(rf"(?:[^\t]*\t[^\t]*\t)??{_TIME}")
_STEP_STARTS = ("##[group]Run ", "Post job cleanup.", "Cleaning up orphan processes")
_ERROR = "##[error]"
_RUNNERS_OWN = re.compile(
    r"##\[|\[command\]|Process completed with exit code|The operation was canceled"
    r"|The (?:job|action|runner|run) .*(?:timed out|exceeded|shutdown|cancel)"
    r"|The process '.*' failed with exit code|Post job cleanup|Cleaning up orphan processes"
    r"|Terminate orphan process"
)
_LONGEST_READ = 4096


class Section(msgspec.Struct):
    """What one step logged, as offsets in the file."""

    start: int
    end: int = 0
    has_error: bool = False

    def tail(self, log: IO[bytes], limit: int) -> bytes:
        """The last whole lines that fit, or the end of the last line if none does."""
        start = max(self.start, self.end - limit - 1)
        log.seek(start)
        content = log.read(self.end - start)
        if len(content) <= limit:
            return content
        return content.partition(b"\n")[2] or content[1:]


def failed_section(log: IO[bytes], step_started_at: str | None) -> Section:
    """The first step with an error, leaving out those that began before the failed one did."""
    earliest = _second(step_started_at)
    size = log.seek(0, os.SEEK_END)
    log.seek(0)
    section, is_candidate = Section(0, size), True
    first_candidate = None
    while raw := log.readline(_LONGEST_READ):
        if b"##[" not in raw and b" cleanup." not in raw and b" orphan " not in raw:
            continue
        second, text = _split(raw.decode(errors="replace"))
        if text.startswith(_STEP_STARTS):
            section.end = log.tell() - len(raw)
            if is_candidate and section.has_error:
                return section
            section, is_candidate = Section(section.end, size), second >= earliest
            if is_candidate and earliest:
                first_candidate = first_candidate or section
        elif text.startswith(_ERROR):
            section.has_error = True
    if is_candidate and section.has_error:
        return section
    return first_candidate or Section(0, size)


def program_lines(log: bytes) -> Iterator[str]:
    """The lines that the step's command printed, as it would print them on any machine."""
    in_script = False
    for line in log.decode(errors="replace").split("\n"):
        text = _split(line)[1]
        # A step begins by showing its script and its environment.
        if text.startswith(_STEP_STARTS[0]):
            in_script = True
        elif text.startswith("##[endgroup]"):
            in_script = False
        elif not in_script:
            for part in map(plain, text.removeprefix(_ERROR).splitlines()):
                if part and not _RUNNERS_OWN.match(part):
                    yield part


def _split(line: str) -> tuple[str, str]:
    prefix = _PREFIX.match(line)
    return (prefix[1], line[prefix.end() :]) if prefix else ("", line)


def _second(time: str | None) -> str:
    """As the log would write it."""
    try:
        return f"{datetime.fromisoformat(time or '').astimezone(UTC):%Y-%m-%dT%H:%M:%S}"
    except ValueError:
        return ""
