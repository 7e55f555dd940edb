"""Turns a linker's symbol into the name in the source, where that is simple."""

import re

_SUFFIX = re.compile(r"constprop|isra|part|cold|lto_priv|localalias|llvm|__uniq|\d+")
_RUST_ESCAPES = {
    "SP": "@",
    "BP": "*",
    "RF": "&",
    "LT": "<",
    "GT": ">",
    "LP": "(",
    "RP": ")",
    "C": ",",
}


def readable(symbol: bytes) -> str:
    parts = symbol.partition(b"@")[0].decode(errors="replace").split(".")
    while len(parts) > 1 and _SUFFIX.fullmatch(parts[-1]):
        parts.pop()
    name = ".".join(parts)
    return _demangled(name) or name


def _demangled(name: str) -> str:
    """Empty for templates, operators and whatever else needs a full demangler."""
    if not (start := re.match(r"_Z(N[VKRO]*)?(St)?", name)):
        return ""
    parts = ["std"] if start[2] else []
    rest = name[start.end() :]
    while length := re.match(r"L?([1-9][0-9]{0,3})", rest):
        end = length.end() + int(length[1])
        if end > len(rest):
            return ""
        parts.append(rest[length.end() : end])
        rest = rest[end:].removeprefix("B5cxx11")
        if not start[1]:
            return "::".join(parts)
    if parts and re.match(r"(C[1-3]|D[0-2])E", rest):
        parts.append(("~" if rest[0] == "D" else "") + parts[-1])
    elif not parts or not rest.startswith("E"):
        return ""
    if rest == "E" and re.fullmatch(r"h[0-9a-f]{16}", parts[-1]):
        return "::".join(map(_unescape_rust, parts[:-1]))
    return "::".join(parts).replace("_GLOBAL__N_1", "(anonymous namespace)")


def _unescape_rust(part: str) -> str:
    def character(escape: re.Match[str]) -> str:
        return chr(int(escape[1], 16)) if escape[1] else _RUST_ESCAPES.get(escape[2], escape[0])

    part = part[1:] if part.startswith("_$") else part
    return re.sub(r"\$(?:u([2-7][0-9a-f])|([A-Z]+))\$", character, part.replace("..", "::"))
