"""Picks tests by `--test` patterns."""

import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

from msgspec.structs import replace

from faultbox.model.errors import UsageError, did_you_mean
from faultbox.model.leaves import Leaf, label_of


def select(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """In the order of `names`. Each pattern must match something: a typo is never a pass."""
    names = list(names)
    chosen = set() if patterns else set(names)
    for pattern in patterns:
        matches = _matcher(pattern)
        found = {name for name in names if any(map(matches, _spellings(name)))}
        if not found:
            nearest = did_you_mean(f"test_{pattern.removeprefix('test_')}", names)
            raise UsageError(f'--test "{pattern}" matches no test', nearest)
        chosen |= found
    return [name for name in names if name in chosen]


def select_leaves(leaves: Sequence[Leaf], patterns: Sequence[str]) -> list[Leaf]:
    """A pattern may also name a leaf that only a real run has come upon."""
    by_name, rest = {leaf.name: leaf for leaf in leaves}, []
    unplanned = []
    for pattern in patterns:
        leaf = Leaf.named(pattern if pattern.startswith("test_") else f"test_{pattern}")
        ancestors = (Leaf(leaf.test, leaf.picks[:length]) for length in range(len(leaf.picks)))
        known = next((each for each in ancestors if each.name in by_name), None)
        is_exact = all(label and label == label_of(label) for _, label in leaf.picks)
        if is_exact and known:
            choices = tuple(choice for choice, _ in leaf.picks[len(known.picks) :])
            unplanned.append(replace(leaf, unplanned=choices))
        else:
            rest.append(pattern)
    planned = select(by_name, rest) if rest or not patterns else []
    return [*(by_name[name] for name in planned), *dict.fromkeys(unplanned)]


def _spellings(name: str) -> set[str]:
    """A test's name stands for all of its leaves."""
    whole = {name, name.partition("[")[0]}
    return whole | {each.removeprefix("test_") for each in whole}


def _matcher(pattern: str) -> Callable[[str], object]:
    if not pattern.startswith("~"):
        return lambda name: (
            name == pattern
            or fnmatchcase(name, pattern)
            or fnmatchcase(name, pattern.replace("[", "[[]"))
        )
    try:
        return re.compile(pattern[1:]).search
    except re.error as error:
        raise UsageError(f'--test "{pattern}" is not a regular expression: {error}') from None
