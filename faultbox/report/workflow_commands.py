"""Keeps other people's text from commanding a GitHub Actions runner, which reads all our output."""

import logging
import os
import re
import sys
from typing import Any, TextIO

# The runner obeys "::" at the start of a line, and "##[" anywhere in it.
_COMMAND = re.compile(r"(?:^|(?<=\r))([^\S\r\n]*):(?=:)", re.MULTILINE)
# Inside a JSON string these escapes mean what they replace.
_COLON, _BRACKET = r"\u003a", r"##\u005b"


def on_actions() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def defused(text: str) -> str:
    if not on_actions():
        return text
    return _COMMAND.sub(lambda found: found[1] + _COLON, text).replace("##[", _BRACKET)


def defused_json(line: bytes) -> bytes:
    return line.replace(b"##[", _BRACKET.encode())


class _Guarded:
    def __init__(self, stream: TextIO) -> None:
        self.unguarded = stream

    def write(self, text: str) -> int:
        self.unguarded.write(defused(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unguarded, name)


def guard_streams() -> None:
    """From now on, also defuses what does not go through `say`, such as a spec's print()."""
    if not on_actions():
        return
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) and not hasattr(stream, "unguarded"):
            setattr(sys, name, _Guarded(stream))
    for handler in logging.getLogger("faultbox").handlers:
        if type(handler) is logging.StreamHandler:
            handler.setStream(sys.stderr)


def issue(command: str, message: str, properties: dict[str, str]) -> None:
    """On stderr, which the runner reads too, so that stdout holds only data."""
    listed = ",".join(
        f"{name}={_escaped(value).replace(':', '%3A').replace(',', '%2C')}"
        for name, value in properties.items()
    )
    stream = getattr(sys.stderr, "unguarded", sys.stderr)
    if stream:
        print(f"::{command} {listed}::{_escaped(message)}", file=stream, flush=True)


def _escaped(text: str) -> str:
    return defused(text).replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
