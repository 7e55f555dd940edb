"""Checks the syntax of one spec file, and notes what it loads, defines and names."""

import ast
import warnings
from collections.abc import Iterator, Mapping
from itertools import pairwise

import msgspec
import starlark

from faultbox.model.errors import Location
from faultbox.spec import messages
from faultbox.spec.nesting import check_nesting
from faultbox.spec.tokens import Token, logical_lines, split, tokenize

DIALECT = starlark.Dialect.standard()
DIALECT.enable_keyword_only_arguments = True
DIALECT.enable_f_strings = True


class Load(msgspec.Struct, frozen=True):
    target: str
    # The name in the loaded file, by the name that it gets here.
    symbols: Mapping[str, str]
    line: int


class Definition(msgspec.Struct, frozen=True):
    """A name bound at the top level."""

    name: str
    line: int
    required_parameters: tuple[str, ...] = ()


class ParsedFile:
    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self.tokens = tokenize(text.replace("\r", "\n") + "\n")
        self.lines = list(logical_lines(self.tokens))
        check_nesting(name, self.lines)
        self.tree = self.parse("".join(token.text for token in self.tokens), 0)

        statements = list(self._top_level_statements())
        self.load_statements = [tokens for tokens in statements if tokens[0].text == "load"]
        self.loads = [
            Load(load.module_id, load.symbols, tokens[0].line)
            for load, tokens in zip(self.tree.loads(), self.load_statements, strict=True)
        ]
        self.definitions = [found for tokens in statements for found in _definitions(tokens)]
        self.exports = {d.name for d in self.definitions if not d.name.startswith("_")}

        pairs = [pair for line in self.lines for pair in pairwise(line.tokens)]
        self.attributes = {b.text for a, b in pairs if a.text == "." and b.text.isidentifier()}
        # Not methods, and not the syscall action in write=delay("1s").
        flat = [token for line in self.lines for token in line.tokens]
        self.names = {token.text for token in flat if token.kind == "word"}
        self.may_repeat = "range" in self.names or any(t.text in ("*", "*=") for t in flat)
        self.called = {
            name.text
            for before, name, after in zip(flat[-1:] + flat, flat, flat[1:], strict=False)
            if after.text == "(" and before.text != "."
            if (before.text, name.text) != ("=", "delay") or not before.depth
        }
        self.words = {a.text for a, b in pairs if b.text == "=" and a.kind == "word" and a.depth}
        self.words.update(_string_value(t.text) for t in self.tokens if t.kind == "string")

    def parse(self, text: str, lines_added: int) -> starlark.AstModule:
        try:
            return starlark.parse(self.name, text, DIALECT)
        except starlark.StarlarkError as error:
            report = str(error)
        if unclosed := self._unclosed_bracket(report):
            report = f'error: this "{unclosed.text}" is never closed'
            line = unclosed.line
        else:
            frames = messages.frames(report)
            line = max(frames[-1][1] - lines_added, 1) if frames else 1
            if "incorrect indentation" in report:
                line = next((t[0].line for _, t in self.lines if t[0].line > line), line)
        raise messages.syntax_error(report, Location(self.name, line))

    def _unclosed_bracket(self, report: str) -> Token | None:
        # The parser blames the first line of the file, or whatever statement comes next.
        if self.tokens[-1].depth == 0 or "Parse error: unexpected" not in report:
            return None
        opening = [token for token in self.lines[-1].tokens if token.depth == 0][-1]
        return opening if messages.frames(report)[-1][1] not in range(2, opening.line) else None

    def _top_level_statements(self) -> Iterator[list[Token]]:
        for indent, tokens in self.lines:
            if indent == 0:
                yield from [tokens] if tokens[0].text == "def" else split(tokens, ";", 0)


def _definitions(statement: list[Token]) -> Iterator[Definition]:
    line = statement[0].line
    if statement[0].text == "def":
        end = next(i for i, token in enumerate(statement) if token.text == ")" and not token.depth)
        parameters = split(statement[3:end], ",", 1)
        required = tuple(p[0].text for p in parameters if len(p) == 1 and p[0].kind == "word")
        yield Definition(statement[1].text, line, required)
        return
    target, *assigned = split(statement, "=", 0)
    if not assigned or any(token.text == "lambda" and not token.depth for token in target):
        return
    # In `a, (b, c), d[i], e.f = ...` the names bound are a, b and c.
    texts = ["", *(token.text for token in target), ""]
    lookup_depth: int | None = None
    for before, token, after in zip(texts, target, texts[2:], strict=False):
        if lookup_depth is not None and token.depth > lookup_depth:
            continue
        opens_lookup = token.text in ("(", "[") and before not in ("", ",", "(", "[")
        lookup_depth = token.depth if opens_lookup else None
        if token.text.isidentifier() and before != "." and after not in (".", "(", "["):
            yield Definition(token.text, line)


def _string_value(literal: str) -> str:
    literal = literal.removeprefix("f")
    if "\\" in literal:
        with warnings.catch_warnings(action="ignore"):
            try:
                return str(ast.literal_eval(literal))
            except (SyntaxError, ValueError):
                return literal
    literal = literal.removeprefix("r")
    quotes = 3 if literal.startswith(('"""', "'''")) else 1
    return literal[quotes:-quotes]
