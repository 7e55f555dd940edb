"""Finds the Go runtime's own tables, which stripping leaves in place."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from faultbox.linux.symbols.elf import PF_W, Elf

GO_118 = b"\xf0\xff\xff\xff\0\0"
_GO_120 = b"\xf1\xff\xff\xff\0\0"
_HEADER = struct.Struct("<6sBBQ8xQQQQQQ")
_MODULE_WORDS = 50


class Header(NamedTuple):
    """runtime.pcHeader. The last five are offsets from its start."""

    magic: bytes
    quantum: int
    pointer_size: int
    function_count: int
    text: int
    names: int
    units: int
    files: int
    values: int
    functions: int


class LineTable(NamedTuple):
    address: int
    header: Header
    data: bytes


def find_line_table(elf: Elf) -> LineTable | None:
    for address, data in _hiding_places(elf):
        for magic in (_GO_120, GO_118):
            for at in _occurrences(data, magic):
                header = Header(*_HEADER.unpack_from(data, at))
                if (
                    header.pointer_size == 8
                    and header.quantum in (1, 2, 4)
                    and 0 < header.names < header.units < header.files < header.values
                    and header.values
                    < header.functions
                    < len(data) - at - 8 * header.function_count
                ):
                    return LineTable(address + at, header, data[at:])
    return None


def module_words(elf: Elf, table: LineTable) -> list[int]:
    """The start of runtime.moduledata, which opens with pointers to the header and the names."""
    opening = (table.address, table.address + table.header.names)
    for _, data in _writable(elf):
        for at in _occurrences(data, struct.pack("<QQ", *opening)):
            return list(struct.unpack_from(f"<{_MODULE_WORDS}Q", data, at))
    # Some linkers leave a PIE's pointers zero, with their values only in the relocations.
    for section in elf.named(b".rela.dyn", b".rela"):
        rows = struct.iter_unpack("<Q8xQ", elf.content(section))
        pointers: dict[int, int] = dict(rows)
        for at, target in pointers.items():
            if (target, pointers.get(at + 8)) == opening:
                return [pointers.get(at + 8 * word, 0) for word in range(_MODULE_WORDS)]
    return []


def _hiding_places(elf: Elf) -> Iterator[tuple[int, bytes]]:
    sections = elf.named(b".gopclntab", b".data.rel.ro.gopclntab")
    if elf.named(b".go.buildinfo", b".note.go.buildid"):
        # An external linker merges the table of a PIE into this section.
        sections += elf.named(b".data.rel.ro")
    for section in sections:
        yield section.address, elf.content(section)
    if not elf.sections:
        for segment in elf.segments:
            yield segment.address, elf.read(segment.offset, segment.file_size)


def _writable(elf: Elf) -> Iterator[tuple[int, bytes]]:
    for section in elf.named(b".go.module", b".noptrdata"):
        yield section.address, elf.content(section)
    for segment in elf.segments:
        if segment.flags & PF_W:
            yield segment.address, elf.read(segment.offset, segment.file_size)


def _occurrences(data: bytes, wanted: bytes) -> Iterator[int]:
    at = -1
    while (at := data.find(wanted, at + 1)) >= 0:
        yield at
