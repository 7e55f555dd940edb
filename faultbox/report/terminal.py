"""Messages for people. They go to stderr, and other people's text in them stays text."""

import contextlib
import os
import re
import sys
from typing import Literal

from faultbox.model.errors import FaultboxError
from faultbox.report.workflow_commands import defused

Colour = Literal["red", "green", "yellow", "dim", "bold"]
_CODES = {"red": 31, "green": 32, "yellow": 33, "dim": 2, "bold": 1}
# Control characters, and the marks that reorder a line.
_UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line in which escapes are spelled out instead of obeyed."""
    return defused(_UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text))


def indented(text: str, indent: str = "  ") -> str:
    return "\n".join(indent + printable(line) for line in text.split("\n"))


def paint(text: str, colour: Colour) -> str:
    if os.environ.get("NO_COLOR") or not (sys.stderr and sys.stderr.isatty()):
        return text
    return f"\x1b[{_CODES[colour]}m{text}\x1b[0m"


def say(text: str = "") -> None:
    """The caller makes outside text `printable`. A closed terminal does not stop a run."""
    with contextlib.suppress(OSError):
        if sys.stderr:
            print(defused(text), file=sys.stderr, flush=True)


def note(text: str) -> None:
    say(f"note: {printable(text)}")


def warn(text: str) -> None:
    say(f"{paint('warning:', 'yellow')} {indented(text).lstrip()}")


def error(problem: FaultboxError) -> None:
    say(f"{paint('error:', 'red')} [{problem.code}] {indented(str(problem)).lstrip()}")
