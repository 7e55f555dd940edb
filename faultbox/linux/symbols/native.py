"""Function names from an ELF symbol table."""

import struct
from array import array
from bisect import bisect_left, bisect_right

from faultbox.linux.symbols.demangle import readable
from faultbox.linux.symbols.elf import Elf, string_at

_SYMBOL = struct.Struct("<IBxHQQ")
_SHT_SYMTAB = 2
_SHT_DYNSYM = 11
_STT_FUNC = 2


class NativeSymbols:
    def __init__(self, elf: Elf) -> None:
        self._table = self._names = b""
        for kind in (_SHT_SYMTAB, _SHT_DYNSYM):
            if section := next((each for each in elf.sections if each.kind == kind), None):
                self._table = elf.content(section)
                self._names = elf.content(elf.sections[section.link])
                break
        # Slicing out whole columns is several times quicker than unpacking each row.
        starts = array("Q", self._table)[1::3]
        infos = self._table[4 :: _SYMBOL.size]
        rows = [row for row, info in enumerate(infos) if info & 0xF == _STT_FUNC]
        rows.sort(key=starts.__getitem__)
        self._rows = array("I", rows)
        self._start_of = starts.__getitem__

    def function(self, address: int) -> str:
        """Empty unless a symbol's own extent holds the address."""
        last = bisect_right(self._rows, address, key=self._start_of)
        if not last:
            return ""
        first = bisect_left(self._rows, self._start_of(self._rows[last - 1]), key=self._start_of)
        aliases = []
        for row in self._rows[first:last]:
            name, _, section, start, size = _SYMBOL.unpack_from(self._table, row * _SYMBOL.size)
            if section and address < start + size:
                aliases.append(readable(string_at(self._names, name)))
        # The name that callers write: malloc, not __libc_malloc.
        return min(aliases, key=lambda name: (name.startswith("_"), len(name), name), default="")
