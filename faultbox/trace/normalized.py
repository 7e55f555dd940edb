"""A run as outcomes and lanes: its text form, and how two runs differ."""

from collections import Counter
from collections.abc import Iterable, Iterator

import msgspec

from faultbox.trace.lanes import Lanes, one_line

HEADING = "faultbox normalized trace"
_VERSION_LINE = f"{HEADING} v1"
# Without it, two files that were cut short could compare equal.
_END = "end"


class NormalizedTest(msgspec.Struct, frozen=True):
    name: str
    outcome: str
    lanes: Lanes

    def difference(self, other: "NormalizedTest", my_name: str, other_name: str) -> str | None:
        found = []
        if self.outcome != other.outcome:
            found.append(
                f"the outcome is {self.outcome} in {my_name} and {other.outcome} in {other_name}"
            )
        if event := self.lanes.first_difference(other.lanes):
            found.append(event.describe(my_name, other_name))
        return "\n".join(found) or None


def normalized_lines(tests: Iterable[NormalizedTest]) -> Iterator[str]:
    yield _VERSION_LINE
    for test in tests:
        yield ""
        yield f"test {one_line(test.name)}: {test.outcome}"
        for name in test.lanes.names():
            yield f"  [{name}]"
            yield from (f"    {text}" for text in test.lanes.texts(name))
    yield ""
    yield _END


def parse_normalized(lines: Iterable[str]) -> Iterator[NormalizedTest]:
    """Raises ValueError, whose text says what is wrong with the file."""
    rows = ((number, line.rstrip()) for number, line in enumerate(lines, 1) if line.strip())
    if (first := next(rows, (0, ""))[1]) != _VERSION_LINE:
        raise ValueError(f'it starts with "{first[:60]}", not "{_VERSION_LINE}"')
    following = next(rows, None)

    def entries() -> Iterator[tuple[str, str]]:
        nonlocal following
        lane = None
        while (following := next(rows, None)) and following[1][0].isspace():
            number, line = following
            if line.startswith("  [") and line.endswith("]"):
                lane = line[3:-1]
            elif line.startswith("    ") and lane is not None:
                yield lane, line[4:]
            else:
                raise ValueError(f"line {number} is neither a lane nor an event of one")

    while following and following[1] != _END:
        number, line = following
        name, _, outcome = line.removeprefix("test ").rpartition(": ")
        if not line.startswith("test ") or not name:
            raise ValueError(f"line {number} does not start a test")
        yield NormalizedTest(name, outcome, Lanes(entries()))
    if following is None:
        raise ValueError("it is cut short")
    if extra := next(rows, None):
        raise ValueError(f"line {extra[0]} comes after its end")


def differences(
    first: Iterable[NormalizedTest],
    second: Iterable[NormalizedTest],
    first_name: str,
    second_name: str,
) -> Iterator[tuple[str, str]]:
    """Each test that differs, with its first difference. The order of tests does not count."""
    mine, theirs = _by_name(first), _by_name(second)
    for name in mine | theirs:
        if name not in mine or name not in theirs:
            yield name, f"the test is only in {first_name if name in mine else second_name}"
        elif found := mine[name].difference(theirs[name], first_name, second_name):
            yield name, found


def _by_name(tests: Iterable[NormalizedTest]) -> dict[str, NormalizedTest]:
    runs: Counter[str] = Counter()
    named = {}
    for test in tests:
        name = one_line(test.name)
        runs[name] += 1
        named[f"{name}~{runs[name]}" if runs[name] > 1 else name] = test
    return named
