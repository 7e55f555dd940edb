"""print, duration and getenv, and the limit on a range."""

import sys

from faultbox.model.errors import SpecError
from faultbox.model.quantities import parse_duration
from faultbox.spec.calls import Builtin, Call
from faultbox.spec.values import clean

_LONGEST_RANGE = 10_000_000
# A spec often prints what a service answered, which must not drive the terminal.
_VISIBLE_CONTROLS = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"
}


def _print(call: Call) -> None:
    text = call.bind("text", keywords=("sep",)).required("text", str)
    if not call.context.quiet:
        print(text.translate(_VISIBLE_CONTROLS), file=sys.stderr, flush=True)


def _duration(call: Call) -> int:
    return parse_duration(call.bind("text").required("text", object))


def _getenv(call: Call) -> str | None:
    name = call.bind("name", keywords=("default",)).required("name", str)
    if not name or "=" in name or "\0" in name:
        raise SpecError(f"getenv(): {name!r} is not the name of an environment variable")
    value = call.context.sources.inputs.getenv(name)
    return None if value is None else clean(value)


def _check_range(call: Call) -> None:
    if call.args[0] > _LONGEST_RANGE:
        raise SpecError(
            f"this range has more than {_LONGEST_RANGE:,} numbers",
            "Shorten it, or go through it with for.",
        )


BUILTINS: dict[str, Builtin] = {
    "print": _print,
    "duration": _duration,
    "getenv": _getenv,
    "_check_range": _check_range,
}
