"""observe and decoder: log lines as events."""

import re
from functools import partial
from typing import Any

import msgspec

from faultbox.model.errors import SpecError, did_you_mean
from faultbox.model.services import Observer, Stream
from faultbox.spec.calls import Builtin, Call
from faultbox.spec.values import Ref

_DECODERS = ("json", "logfmt", "regex")


class _Decoder(msgspec.Struct, frozen=True):
    name: Any
    pattern: str


def _decoder(call: Call) -> Ref:
    given = call.bind("name", keywords=("pattern",))
    name = given.required("name", str)
    if name not in _DECODERS:
        raise SpecError(f'"{name}" is not a decoder', did_you_mean(name, _DECODERS))
    if name == "regex":
        _check_pattern(given.required("pattern", str))
    elif given.has("pattern"):
        raise SpecError(f'decoder("{name}") takes no pattern=', 'Use decoder("regex").')
    decoder = _Decoder(name, given.get("pattern", str, ""))
    return call.context.refs.add(decoder, f'decoder("{name}")')


def _check_pattern(pattern: str) -> None:
    try:
        groups = re.compile(pattern).groupindex
    except (re.error, RecursionError, OverflowError) as error:
        raise SpecError(f"decoder(): pattern= is not a regular expression: {error}") from None
    if not groups:
        raise SpecError(
            "decoder(): pattern= has no named group", "Write each field as (?P<name>...)."
        )


def _observe(stream: Stream, call: Call) -> Ref:
    decoder = call.bind("decoder").made("decoder", _Decoder, 'decoder("json") or the like')
    observer = Observer(stream, decoder.name, decoder.pattern) if decoder else Observer(stream)
    return call.context.refs.add(observer, f"{call.name}(...)")


BUILTINS: dict[str, Builtin] = {
    "decoder": _decoder,
    "observe.stdout": partial(_observe, "stdout"),
    "observe.stderr": partial(_observe, "stderr"),
}
