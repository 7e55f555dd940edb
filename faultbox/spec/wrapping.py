"""Makes a program of a parsed file.

Every file runs in the module that holds the prelude. So that its names stay its own, it is wrapped
in a function that takes what it loads and returns what it defines.
"""

import io
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property

import starlark

from faultbox.model.spelling import quoted
from faultbox.spec.parsing import ParsedFile

# How many lines the wrapper puts before the file's first.
WRAPPER_LINES = 1
# Starlark's own functions that go through a whole range, and cannot be interrupted.
_GREEDY = frozenset(
    ("all", "any", "enumerate", "list", "max", "min", "reversed", "sorted", "tuple", "zip")
)


class WrappedFile:
    def __init__(self, parsed: ParsedFile, imports: Mapping[str, tuple[str, str]]) -> None:
        """`imports` gives the file and the name there of each name that this file loads."""
        self.parsed = parsed
        self._arguments = {
            here: f'_files[{quoted(file)}]["{there}"]' for here, (file, there) in imports.items()
        }
        if "range" in parsed.names:
            for name in sorted((_GREEDY & parsed.called) - imports.keys()):
                self._arguments[name] = _guarded(name)
        pieces = _indented_without_loads(parsed)
        self._whole = "".join(pieces)
        # For each lone test, the place of its first line in `_without_tests`, and its text.
        self._tests: dict[str, tuple[int, str]] = {}
        rest, done = io.StringIO(), 0
        for name, start, end in _lone_tests(parsed):
            text = "".join(pieces[start:end])
            rest.write("".join(pieces[done:start]))
            self._tests[name] = rest.tell(), text
            rest.write("\n" * text.count("\n"))
            done = end
        self._without_tests = rest.getvalue() + "".join(pieces[done:])
        self._other_exports = parsed.exports - self._tests.keys()

    @cached_property
    def _for_any_other(self) -> starlark.AstModule:
        return self._program(self._without_tests, self._other_exports)

    def whole(self) -> starlark.AstModule:
        return self._program(self._whole, self.parsed.exports)

    def for_test(self, name: str) -> starlark.AstModule:
        """With blank lines for the other tests, since each run compiles the file anew."""
        if name not in self._tests:
            return self._for_any_other
        rest = self._without_tests
        place, text = self._tests[name]
        body = rest[:place] + text + rest[place + text.count("\n") :]
        return self._program(body, self._other_exports | {name})

    def _program(self, body: str, exported: set[str]) -> starlark.AstModule:
        exports = ", ".join(f'"{name}": {name}' for name in sorted(exported))
        arguments = ", ".join(self._arguments.values())
        return self.parsed.parse(
            f"def _file({', '.join(self._arguments)}):\n{body}\n return {{{exports}}}\n"
            f"_files[{quoted(self.parsed.name)}] = _file({arguments})\n",
            WRAPPER_LINES,
        )


def _guarded(greedy: str) -> str:
    checked = f"_with_short_ranges({greedy})"
    # zip goes through each argument to its end, however short the others are.
    return f"_with_trimmed_ranges({checked})" if greedy == "zip" else checked


def _indented_without_loads(parsed: ParsedFile) -> list[str]:
    """One piece of text for each token."""
    pieces = [token.text for token in parsed.tokens]
    for statement in parsed.load_statements:
        first, last = statement[0], statement[-1]
        pieces[first.place : last.place + 1] = [""] * (last.place + 1 - first.place)
        pieces[first.place] = "(None" + "\n" * (last.line - first.line) + ")"
    for line in parsed.lines:
        pieces[line.tokens[0].place] = " " + pieces[line.tokens[0].place]
    return pieces


def _lone_tests(parsed: ParsedFile) -> Iterator[tuple[str, int, int]]:
    """The name and the span of tokens of each `def test_x():` that nothing else mentions."""
    mentions = Counter(token.text for token in parsed.tokens if token.kind == "word")
    for token in parsed.tokens:
        if token.kind == "string" and token.text.startswith("f"):
            mentions.update(re.findall(r"\w+", token.text))
    lines = parsed.lines
    starts = [number for number, line in enumerate(lines) if line.indent == 0]
    for first, after in zip(starts, [*starts[1:], len(lines)], strict=False):
        match [token.text for token in lines[first].tokens[:4]]:
            case ["def", name, "(", ")"] if name.startswith("test_") and mentions[name] == 1:
                yield name, lines[first].tokens[0].place, lines[after - 1].tokens[-1].place + 1
