"""The layout of a 64-bit little-endian ELF file.

Tables are copied with pread: a mapping would hold a descriptor, and would kill us with SIGBUS
if the file were cut short.
"""

import os
import struct
from functools import cached_property
from typing import NamedTuple

# What reading a corrupt or foreign file can raise.
MALFORMED = (ValueError, IndexError, OverflowError, struct.error)

_HEADER = struct.Struct("<6s26xQQ8xH2xHH")
_SEGMENT = struct.Struct("<IIQQ8xQQ8x")
_SECTION = struct.Struct("<II8xQQQI20x")
_PT_LOAD = 1
PF_X = 1
PF_W = 2


class Segment(NamedTuple):
    flags: int
    offset: int
    address: int
    file_size: int
    memory_size: int


class Section(NamedTuple):
    name: bytes
    kind: int
    address: int
    offset: int
    size: int
    link: int


def string_at(table: bytes, start: int, longest: int = 1 << 14) -> bytes:
    """Cut to `longest`, since any number of rows may point into one long string."""
    end = table.find(b"\0", start, start + longest)
    if end < 0 and start + longest > len(table):
        raise ValueError("a name runs past the end of its table")
    return table[start : start + longest if end < 0 else end]


class Elf:
    """Borrows the descriptor. Addresses are those that the file was linked at."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._size = os.fstat(descriptor).st_size
        magic, table, self._section_table, count, self._section_count, self._name_section = (
            _HEADER.unpack(self.read(0, _HEADER.size))
        )
        if magic != b"\x7fELF\x02\x01":
            raise ValueError("not a 64-bit little-endian ELF file")
        rows = _SEGMENT.iter_unpack(self.read(table, count * _SEGMENT.size))
        self.segments = [Segment(*row[1:]) for row in rows if row[0] == _PT_LOAD]

    @cached_property
    def sections(self) -> list[Section]:
        """Empty where they are missing or damaged; a program runs without them."""
        try:
            table = self.read(self._section_table, self._section_count * _SECTION.size)
            rows = list(_SECTION.iter_unpack(table))
            names = self.read(*rows[self._name_section][3:5])
            return [Section(string_at(names, row[0], 64), *row[1:]) for row in rows]
        except MALFORMED:
            return []

    def named(self, *names: bytes) -> list[Section]:
        return [section for name in names for section in self.sections if section.name == name]

    def read(self, offset: int, size: int) -> bytes:
        if offset + size > self._size:
            raise ValueError("a table runs past the end of the file")
        return os.pread(self._descriptor, size, offset)

    def content(self, section: Section) -> bytes:
        return self.read(section.offset, section.size)

    def loaded(self, address: int, size: int) -> bytes:
        """Up to `size` bytes from an address, stopping at the end of its segment."""
        for segment in self.segments:
            if 0 <= (skip := address - segment.address) < segment.file_size:
                return self.read(segment.offset + skip, min(size, segment.file_size - skip))
        return b""
