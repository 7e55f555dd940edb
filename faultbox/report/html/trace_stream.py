"""trace.json in one pass: each test's events in batches, and then the test itself."""

import json
from collections.abc import Iterator
from decimal import Decimal
from itertools import takewhile
from typing import Any

import ijson
import msgspec

from faultbox.bundle.json_tokens import Token
from faultbox.bundle.trace_json import TraceEvent
from faultbox.bundle.trace_text import CLOSING, EVENT, EVENTS, TEST, trace_lines, trace_tokens

# A batch of events, or the keys of the test that the batches before it belong to.
Piece = list[TraceEvent] | dict[str, Any]

_BATCH = 2000
_decode_events = msgspec.json.Decoder(list[TraceEvent]).decode


class OtherLayoutError(Exception):
    """The trace is not laid out as `write_trace` does it. It may still be valid."""


def pieces_by_line(chunks: Iterator[bytes]) -> Iterator[Piece]:
    """For our own layout, with one event a line. Many times faster than `pieces_by_token`."""
    lines = trace_lines(chunks)
    try:
        _opened(next(lines), "tests")
        while (line := next(lines)) != CLOSING:
            test = _opened(line, "events")
            batch = []
            for line in lines:
                if line in (CLOSING, CLOSING + b","):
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
    tokens = trace_tokens(chunks)
    for prefix, kind, _ in tokens:
        if (prefix, kind) == (TEST, "start_map"):
            yield from _test_by_token(tokens)


def _test_by_token(tokens: Iterator[Token]) -> Iterator[Piece]:
    test = ijson.ObjectBuilder()
    test.event("start_map", None)
    for prefix, kind, value in takewhile(lambda token: token[:2] != (TEST, "end_map"), tokens):
        if (prefix, kind) == (EVENTS, "start_array"):
            inside = takewhile(lambda token: token[0] != EVENTS, tokens)
            for event in ijson.items(inside, EVENT):
                yield [msgspec.convert(event, TraceEvent)]
        else:
            test.event(kind, float(value) if isinstance(value, Decimal) else value)
    yield test.value


def _opened(line: bytes, key: str) -> dict[str, Any]:
    if not line.endswith(f'"{key}": ['.encode()):
        raise OtherLayoutError
    keys: dict[str, Any] = json.loads(line + CLOSING)
    return keys


def _events(lines: list[bytes]) -> list[TraceEvent]:
    return _decode_events(b"[" + b"\n".join(lines).removesuffix(b",") + b"]")
