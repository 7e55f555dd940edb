"""Picks tests by `--test` patterns."""

import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

from faultbox.model.errors import UsageError, did_you_mean


def select(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """In the order of `names`. Each pattern must match something: a typo is never a pass."""
    names = list(names)
    chosen = set() if patterns else set(names)
    for pattern in patterns:
        matches = _matcher(pattern)
        found = {name for name in names if matches(name) or matches(name.removeprefix("test_"))}
        if not found:
            nearest = did_you_mean(f"test_{pattern.removeprefix('test_')}", names)
            raise UsageError(f'--test "{pattern}" matches no test', nearest)
        chosen |= found
    return [name for name in names if name in chosen]


def _matcher(pattern: str) -> Callable[[str], object]:
    if not pattern.startswith("~"):
        return lambda name: name == pattern or fnmatchcase(name, pattern)
    try:
        return re.compile(pattern[1:]).search
    except re.error as error:
        raise UsageError(f'--test "{pattern}" is not a regular expression: {error}') from None
