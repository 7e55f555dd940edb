"""print, duration and getenv."""

import sys

from faultbox.model.errors import SpecError
from faultbox.model.quantities import parse_duration
from faultbox.spec.calls import Builtin, Call
from faultbox.spec.values import clean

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


def _range_too_long(call: Call) -> None:
    raise SpecError(
        "this range has more than 10,000,000 numbers", "Shorten it, or go through it with for."
    )


BUILTINS: dict[str, Builtin] = {
    "print": _print,
    "duration": _duration,
    "getenv": _getenv,
    "_range_too_long": _range_too_long,
}
