"""A stream of JSON as ijson's tokens, without the input on which ijson crashes."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import ijson

# A place in the document, a kind of token, and its value.
Token = tuple[str, str, Any]

# ijson keeps the whole place of each open level, so its memory grows with the depth's square.
_DEEPEST = 100
_STEPS = {**dict.fromkeys(b"[{", 1), **dict.fromkeys(b"]}", -1)}
_NO_BRACKETS = bytes(byte for byte in range(256) if byte not in _STEPS)
_LONGEST_NUMBER = 100
_AS_SHAPE = bytes.maketrans(b"123456789E", b"000000000e")


def tokens_of(chunks: Iterator[bytes]) -> Iterator[Token]:
    """Raises ValueError or ijson.JSONError."""
    tokens: Iterator[Token] = ijson.parse(_CheckedFile(chunks))
    return tokens


class _CheckedFile:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._in_string = False
        self._backslash = b""
        self._depth = 0
        self._shape = b""

    def read(self, size: int) -> bytes:
        # ijson reads nothing at first, to learn whether the file is binary.
        chunk = next(self._chunks, b"") if size else b""
        bare = self._outside_strings(chunk)
        steps = map(_STEPS.__getitem__, bare.translate(None, _NO_BRACKETS))
        depths = list(accumulate(steps, initial=self._depth))
        if max(depths) > _DEEPEST:
            raise ValueError(f"it is nested more than {_DEEPEST} deep")
        self._depth = depths[-1]
        self._shape = shape = self._shape[-_LONGEST_NUMBER:] + bare.translate(_AS_SHAPE, b"+-")
        if b"0" * _LONGEST_NUMBER in shape or b"e00000" in shape:
            raise ValueError("it has a number that is out of range")
        return chunk

    def _outside_strings(self, chunk: bytes) -> bytes:
        text = (self._backslash + chunk).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._backslash = b"\\" * text.endswith(b"\\")
        parts = text.split(b'"')
        bare = b"".join(parts[self._in_string :: 2])
        self._in_string ^= len(parts) % 2 == 0
        return bare
