"""Globs as regular expressions whose time does not multiply with each star."""

import re
from collections.abc import Callable, Sequence


def with_gaps(parts: Sequence[str], gap: str = ".*") -> str:
    """Each part but the last is taken where it first fits, since no later place could be better."""
    first, *rest = parts
    middle = "".join(f"(?>{gap}?{part})" for part in rest[:-1])
    return first + middle + "".join(f"{gap}?{last}" for last in rest[-1:])


def glob_expression(glob: str, decode: Callable[[str], str] = str) -> str:
    """`*` matches anything, and `?` one character. `decode` is applied to the text between them."""
    parts = (part.split("?") for part in re.split(r"\*+", glob))
    return with_gaps([".".join(re.escape(decode(text)) for text in part) for part in parts])
