"""Picks the line of a step's output that names its failure."""

import re
from collections.abc import Iterable

from faultbox.capsule.signature import GAP, clean_line

_LONGEST_READ = 2000
# Best first. The signature is what the pattern matches in the first line that it fits.
_NAMING = [
    re.compile(pattern)
    for pattern in (
        # Go and Faultbox.
        r"^--- FAIL: .*",
        # pytest cuts the message that follows to the terminal's width, except in CI.
        r"^FAILED [^\s\[(]+(?:\[.*?\](?= - |$))?",
        r"^ERROR [^\s\[]+\.py(?:::[^\s\[]+(?:\[.*?\](?= - |$))?)?",
        r"^test .+ \.\.\. FAILED$",
        r"^---- .+ stdout ----$",
        r"^thread '.+ panicked at .*",
        r"^(?:FAIL|ERROR): \w+ \(.*",
        r"^--- (?:ERROR|INCONCLUSIVE): .*",
        # Compilers and linkers.
        r"^\S+:\d+(?::\d+)?: (?:fatal )?error\b.*",
        r"^error\[E\d+\]: .*",
        r"^\S+\.go:\d+:\d+: .*",
        r"undefined reference to .*",
        r"^(?:panic|fatal error): .*",
    )
]
_SUBTEST = re.compile(r"--- FAIL: (\S+)")
_COMPLAINT = re.compile(r"(?i)(?:error|exception)\b|\b(?:fatal|fail(?:ed|ure)?|not ok)\b")
_CLOSING = re.compile(
    r"(?i)\b\d+ (?:\w+ )?(?:failed|failing|failures?|passed|errors?|problems?)\b"
    r"|\b(?:failures|errors)[=:] ?\d|^FAIL(?:ED)?(?: \S+ [\d.]+s)?$|^exit (?:status|code) \d"
    r"|^g?make(?:\[\d+\])?: |^error: (?:test failed|could not compile)|^npm (?:ERR!|error)"
)


def failure_signature(output: Iterable[str], *, finished: bool = True) -> str | None:
    """A step that was cut off ended on no line in particular, so only a named failure counts."""
    lines = [line[:_LONGEST_READ] for line in output]
    chosen = _named_failure(lines) or (_last_words(lines) if finished else "")
    # The runner writes *** in place of a secret.
    return clean_line(chosen.replace("***", GAP)) or None


def _named_failure(lines: list[str]) -> str:
    for pattern in _NAMING:
        if found := [match[0] for match in map(pattern.search, lines) if match]:
            return _innermost(found)
    return ""


def _innermost(found: list[str]) -> str:
    """Go reports a test as failed, then the subtest that is the cause."""
    chosen = found[0]
    for line in found[1:]:
        parent = _SUBTEST.match(chosen)
        if parent and line.startswith(parent[0] + "/"):
            chosen = line
    return chosen


def _last_words(lines: list[str]) -> str:
    telling = [line for line in lines if not _CLOSING.search(line)]
    complaints = [line for line in telling if _COMPLAINT.search(line)]
    candidates = [*lines, *telling, *complaints]
    return next((line for line in reversed(candidates) if clean_line(line)), "")
