"""trace.json as a stream of lines or of JSON tokens, in bounded memory. Raises ValueError."""

import codecs
from collections.abc import Iterator

import ijson

from faultbox.bundle import limits
from faultbox.bundle.json_tokens import Token, tokens_of

# Where tests and their events are, as the first part of a token names it.
TEST = "tests.item"
EVENTS = "tests.item.events"
EVENT = "tests.item.events.item"
# The line that ends a test's events, or the tests.
CLOSING = b"]}"


def trace_lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """For the layout of `write_trace`, which puts each event on a line."""
    begun: list[bytes] = []
    length = 0
    for chunk in _without_mark(chunks):
        # In JSON a carriage return is only ever white space.
        *ends, rest = chunk.replace(b"\r", b"").split(b"\n")
        if ends:
            ends[0] = b"".join([*begun, ends[0]])
            begun, length = [], 0
            yield from ends
        begun.append(rest)
        if (length := length + len(rest)) > limits.EVENT_BYTES:
            raise _too_large()
    yield b"".join(begun)


def trace_tokens(chunks: Iterator[bytes]) -> Iterator[Token]:
    """For any layout."""
    # Bytes read since the last token outside an event.
    held, in_event = 0, False

    def bounded(source: Iterator[bytes]) -> Iterator[bytes]:
        nonlocal held
        for chunk in source:
            if held > limits.EVENT_BYTES:
                raise _too_large()
            # The parser starts an unfinished string over with each read, so reads grow with it.
            data = bytearray(chunk)
            while len(data) < min(held, limits.EVENT_BYTES - held) and (more := next(source, b"")):
                data += more
            held += len(data)
            yield bytes(data)

    try:
        for token in tokens_of(bounded(_without_mark(chunks))):
            if token[0] == EVENT:
                in_event = token[1] in ("start_map", "map_key", "start_array")
            if not in_event:
                held = 0
            yield token
    except ijson.JSONError as error:
        raise ValueError(str(error).partition("\n")[0]) from error


def _without_mark(chunks: Iterator[bytes]) -> Iterator[bytes]:
    yield next(chunks, b"").removeprefix(codecs.BOM_UTF8)
    yield from chunks


def _too_large() -> ValueError:
    return ValueError(f"it has an event or a value of more than {limits.EVENT_BYTES >> 20} MiB")
