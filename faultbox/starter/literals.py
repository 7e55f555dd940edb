"""Values as Starlark source, in which other people's text stays text."""

import json
import re
from collections.abc import Iterator

import msgspec

from faultbox.model.errors import UsageError

# No real argument or variable holds a NUL, so it can mark a secret's place inside a string.
_MARK = "\0"
_SECRET_NAME = re.compile(
    r"(PASSWORD|PASSWD|PASSPHRASE|SECRET|TOKEN|CREDENTIALS?|APIKEY|KEY_BASE|[_.](KEY|PASS|PWD))$",
    re.IGNORECASE,
)
_PASSWORD_INSIDE = re.compile(r"://[^/@\s]*:[^/@\s\0]+@|password=[^\s\0]", re.IGNORECASE)
_WIDTH = 100


class Source(msgspec.Struct, frozen=True):
    """Starlark that is written as it is."""

    text: str


def is_secret(name: str, value: str = "") -> bool:
    return bool(_SECRET_NAME.search(name) or _PASSWORD_INSIDE.search(value))


def from_environment(name: str, default: str | None = None) -> str:
    """Stands for a variable that the spec reads. It survives being joined and split into words."""
    return _MARK + json.dumps([name, default]).encode().hex() + _MARK


def is_plain(text: str) -> bool:
    return _MARK not in text


def variables_in(value: object) -> Iterator[tuple[str, str | None]]:
    """The name and default of each variable that the value reads."""
    if isinstance(value, str):
        for part in value.split(_MARK)[1::2]:
            name, default = json.loads(bytes.fromhex(part))
            yield name, default
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from variables_in(item)


def literal(value: object, indent: str = "    ") -> str:
    if isinstance(value, Source):
        return value.text
    if isinstance(value, str):
        return _string(value)
    inner = indent + "    "
    if isinstance(value, dict):
        ends, items = "{}", [f"{literal(k)}: {literal(v, inner)}" for k, v in value.items()]
    elif isinstance(value, list):
        ends, items = "[]", [literal(item, inner) for item in value]
    else:
        return repr(value)
    if len(line := ", ".join(items)) < _WIDTH - 25:
        return ends[0] + line + ends[1]
    return ends[0] + "".join(f"\n{inner}{item}," for item in items) + f"\n{indent}{ends[1]}"


def comment(text: str) -> str:
    return "# " + "".join(map(_visible, text))


def _string(text: str) -> str:
    terms = []
    for index, part in enumerate(text.split(_MARK)):
        if index % 2:
            ((name, default),) = variables_in(_MARK + part + _MARK)
            given = f"secret({_string(name)})"
            terms.append(f"getenv({_string(name)}, {_string(default)})" if default else given)
        elif part:
            if re.search("[\ud800-\udfff]", part):
                raise UsageError(f"{part!a} is not UTF-8, which a spec must be", "Rename it.")
            escaped = part.replace("\\", "\\\\").replace('"', '\\"')
            terms.append('"' + "".join(map(_visible, escaped)) + '"')
    return " + ".join(terms) or '""'


def _visible(char: str) -> str:
    if char.isprintable():
        return char
    if char == "\n":
        return "\\n"
    return f"\\u{ord(char):04x}" if ord(char) < 0x10000 else f"\\U{ord(char):08x}"
