"""Splits Starlark into tokens, since the interpreter shows no syntax tree.

Python's tokenizer will not do: what it accepts, and how it splits f-strings, varies by version.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

OPENING = frozenset("([{")
CLOSING = frozenset(")]}")
_INVISIBLE = str.maketrans({"\f": "", "\ufeff": "", "\xa0": " "})
_TOKEN = re.compile(
    r"""
      (?P<space>[ \t\f\xa0\ufeff]+|\\[ \t]*\n)
    | (?P<comment>\#[^\n]*)
    | (?P<newline>\n)
    | (?P<string>(?:fr|[rf])?(?:
          "{3}(?>[^"\\]|\\.|"(?!""))*+(?:"{3})?
        | '{3}(?>[^'\\]|\\.|'(?!''))*+(?:'{3})?
        | "(?>[^"\\\n]|\\.)*+"?
        | '(?>[^'\\\n]|\\.)*+'?))
    | (?P<word>\w+)
    | (?P<symbol>(?:<<|>>|//|[-+*/%&|^<>=!])=|.)
    """,
    re.VERBOSE | re.DOTALL,
)


class Token(NamedTuple):
    kind: str
    text: str
    line: int
    # Its place in the list of all tokens.
    place: int
    # How many brackets are open around it. A bracket is outside itself.
    depth: int


class Line(NamedTuple):
    """A logical line, without spaces and comments."""

    indent: int
    tokens: list[Token]


def tokenize(text: str) -> list[Token]:
    """Loses no text, except that what is invisible between tokens becomes plain spaces."""
    tokens: list[Token] = []
    line, depth = 1, 0
    for found in _TOKEN.finditer(text):
        kind, piece = found.lastgroup or "", found[0]
        if kind == "space":
            piece = "\\\n" if piece[0] == "\\" else piece.translate(_INVISIBLE).expandtabs()
        elif piece in CLOSING:
            depth = max(depth - 1, 0)
        tokens.append(Token(kind, piece, line, len(tokens), depth))
        depth += piece in OPENING
        line += piece.count("\n")
    return tokens


def logical_lines(tokens: list[Token]) -> Iterator[Line]:
    indent = 0
    pending: list[Token] = []
    for token in tokens:
        if token.kind == "newline" and token.depth == 0:
            if pending:
                yield Line(indent, pending)
            indent, pending = 0, []
        elif token.kind == "space" and not pending:
            indent = len(token.text)
        elif token.kind not in ("space", "comment", "newline"):
            pending.append(token)
    if pending:
        yield Line(indent, pending)


def split(tokens: list[Token], separator: str, depth: int) -> list[list[Token]]:
    parts: list[list[Token]] = [[]]
    for token in tokens:
        if token.text == separator and token.depth == depth:
            parts.append([])
        else:
            parts[-1].append(token)
    return [part for part in parts if part]
