"""trace.json in one pass: each test's events in batches, and then the test itself."""

import json
from collections.abc import Iterator
from decimal import Decimal
from itertools import takewhile
from typing import Any

import ijson
import msgspec

from faultbox.bundle.json_tokens import Token, tokens_of
from faultbox.bundle.trace_json import TraceEvent

# A batch of events, or the keys of the test that the batches before it belong to.
Piece = list[TraceEvent] | dict[str, Any]

_TEST = "tests.item"
_EVENTS = "tests.item.events"
_CLOSING = b"]}"
_BATCH = 2000
_LONGEST_LINE = 1 << 25
_decode_events = msgspec.json.Decoder(list[TraceEvent]).decode


class OtherLayoutError(Exception):
    """The trace is not laid out as `write_trace` does it. It may still be valid."""


def pieces_by_line(chunks: Iterator[bytes]) -> Iterator[Piece]:
    """For our own layout, with one event a line. Many times faster than `pieces_by_token`."""
    lines = _lines(chunks)
    try:
        _opened(next(lines), "tests")
        while (line := next(lines)) != _CLOSING:
            test = _opened(line, "events")
            batch = []
            for line in lines:
                if line in (_CLOSING, _CLOSING + b","):
                    break
                batch.append(line)
                if len(batch) == _BATCH:
                    yield _events(batch)
                    batch = []
            yield _events(batch)
            yield test
        if any(lines):
            raise OtherLayoutError
    except (ValueError, StopIteration) as error:
        raise OtherLayoutError from error


def pieces_by_token(chunks: Iterator[bytes]) -> Iterator[Piece]:
    """For any layout and any order of keys. Raises ValueError for what is not a trace."""
    try:
        tokens = tokens_of(chunks)
        for prefix, kind, _ in tokens:
            if (prefix, kind) == (_TEST, "start_map"):
                yield from _test_by_token(tokens)
    except ijson.JSONError as error:
        raise ValueError(str(error)) from error


def _test_by_token(tokens: Iterator[Token]) -> Iterator[Piece]:
    test = ijson.ObjectBuilder()
    test.event("start_map", None)
    for prefix, kind, value in takewhile(lambda token: token[:2] != (_TEST, "end_map"), tokens):
        if (prefix, kind) == (_EVENTS, "start_array"):
            inside = takewhile(lambda token: token[0] != _EVENTS, tokens)
            for event in ijson.items(inside, f"{_EVENTS}.item"):
                yield [msgspec.convert(event, TraceEvent)]
        else:
            test.event(kind, float(value) if isinstance(value, Decimal) else value)
    yield test.value


def _opened(line: bytes, key: str) -> dict[str, Any]:
    if not line.endswith(f'"{key}": ['.encode()):
        raise OtherLayoutError
    keys: dict[str, Any] = json.loads(line + _CLOSING)
    return keys


def _events(lines: list[bytes]) -> list[TraceEvent]:
    return _decode_events(b"[" + b"\n".join(lines).removesuffix(b",") + b"]")


def _lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *whole, rest = (rest + chunk).split(b"\n")
        yield from whole
        if len(rest) > _LONGEST_LINE:
            raise OtherLayoutError
    yield rest
