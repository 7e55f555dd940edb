"""Refuses source whose syntax tree is so deep that the interpreter would overflow its stack."""

import msgspec

from faultbox.model.errors import Code, Location, SpecError
from faultbox.spec.tokens import CLOSING, OPENING, Line, Token

MAX_NESTING = 500
_WORD_OPERATORS = frozenset(("and", "or", "not", "in", "if", "for", "lambda"))
# The commas between each of these words and its end do not start a new expression.
_HEADER_ENDS = {"lambda": ":", "for": "in"}


class _Bracket(msgspec.Struct):
    """An upper bound on the height of the expressions in one pair of brackets."""

    operators: int = 0
    tallest_inner: int = 0
    tallest: int = 0


def check_nesting(file: str, lines: list[Line]) -> None:
    # The depth of the latest line at each open indentation. An `elif` nests in the branch before.
    blocks: list[tuple[int, int]] = []
    for indent, tokens in lines:
        while blocks and blocks[-1][0] > indent:
            blocks.pop()
        if blocks and blocks[-1][0] == indent and tokens[0].text not in ("elif", "else"):
            blocks.pop()
        depth = blocks[-1][1] + 1 if blocks else 0
        if blocks and blocks[-1][0] == indent:
            blocks.pop()
        blocks.append((indent, depth))
        if token := _first_too_deep(tokens, MAX_NESTING - depth):
            raise SpecError(
                f"blocks, brackets and operators are nested more than {MAX_NESTING} deep",
                "Split this up, or move data to a file for load_json().",
                location=Location(file, token.line),
                code=Code.SPEC_SYNTAX,
            )


def _first_too_deep(tokens: list[Token], limit: int) -> Token | None:
    brackets = [_Bracket()]
    headers: list[tuple[str, int]] = []
    for token in tokens:
        here = brackets[-1]
        if headers and headers[-1] == (token.text, token.depth):
            headers.pop()
        if token.text in _HEADER_ENDS:
            headers.append((_HEADER_ENDS[token.text], token.depth))
        if token.text in CLOSING and len(brackets) > 1:
            inner, here = brackets.pop(), brackets[-1]
            here.tallest_inner = max(here.tallest_inner, inner.tallest)
        elif token.text in (",", ";") and not (headers and headers[-1][1] == token.depth):
            here.operators = here.tallest_inner = 0
        elif token.kind == "symbol" or token.text in _WORD_OPERATORS:
            here.operators += 1
        here.tallest = max(here.tallest, here.operators + here.tallest_inner)
        if token.text in OPENING:
            brackets.append(_Bracket())
        if max(here.tallest, len(brackets)) > limit:
            return token
    return None
