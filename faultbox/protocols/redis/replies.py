"""Follows one value from a server, in pieces of any size, keeping only its two ends."""

from faultbox.protocols.redis.framing import SHORT_SCALARS, NotRespError, size_in, step_over

KEPT = 32
_SCALARS, _STRINGS, _AGGREGATES = b"+-:_,#(", b"$=!", b"*~>%|"


class ReplyReader:
    def __init__(self, without_items: bool = False) -> None:
        """`without_items` stops after an array's header."""
        self.head = self.tail = b""
        self.is_done = False
        self._without_items = without_items
        self._values_left = 1
        self._bytes_left = 0
        self._line = b""
        self._is_nested = False

    def read(self, data: bytes, start: int) -> int:
        """Reads to the end of the value or of the data, and says where that is."""
        at = start
        while at < len(data) and not self.is_done:
            if self._bytes_left:
                taken = min(self._bytes_left, len(data) - at)
                self._bytes_left -= taken
                at += taken
            else:
                if self._is_nested and not self._line:
                    count, at = step_over(SHORT_SCALARS, data, at, self._values_left)
                    self._values_left -= count
                if self._values_left and at < len(data):
                    at = self._read_line(data, at)
            self.is_done = not self._values_left and not self._bytes_left
        self.head = (self.head + data[start : min(at, start + KEPT)])[:KEPT]
        self.tail = (self.tail + data[max(start, at - KEPT) : at])[-KEPT:]
        return at

    def _read_line(self, data: bytes, at: int) -> int:
        end = data.find(b"\n", at) + 1 or len(data)
        line = (self._line + data[at : min(end, at + KEPT)])[:KEPT]
        kind = line[0]
        if kind not in _SCALARS + _STRINGS + _AGGREGATES:
            raise NotRespError
        if data[end - 1 : end] != b"\n":
            self._line = line
            return end
        self._line = b""
        # Attributes, and pushes among EXEC's results, come besides the values that are due.
        if kind != ord("|") and not (kind == ord(">") and self._is_nested):
            self._values_left -= 1
        if kind not in _SCALARS and (size := size_in(line)) >= 0:
            if kind in _STRINGS:
                self._bytes_left = size + 2
            elif not (self._without_items and kind == ord("*") and not self._is_nested):
                self._values_left += size * (2 if kind in b"%|" else 1)
                self._is_nested = True
        return end
