"""Pieces of Starlark, for the code that writes it."""

import json


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def attribute(owner: str, name: str) -> str:
    is_plain = name.isidentifier() and name.isascii()
    return f"{owner}.{name}" if is_plain else f"getattr({owner}, {quoted(name)})"
