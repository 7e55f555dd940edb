"""From an address in a process to a place in a file."""

import os
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from faultbox.linux.procfs import ProcFS
from faultbox.linux.symbols.elf import MALFORMED, PF_X, Elf, Segment
from faultbox.linux.symbols.maps import DELETED, File, Mapping, open_mapped, read_maps
from faultbox.linux.symbols.tables import Tables, tables_of
from faultbox.model.observations import Frame

_CACHED_ADDRESSES = 8192
# Shared anonymous memory, which some JIT compilers use, is listed as a file.
_PSEUDO_FILES = ("/memfd:", "/dev/zero", "/SYSV", "[")

_T = TypeVar("_T")


class AddressSpace:
    """A snapshot of one process's mappings. Raises OSError if they cannot be read.

    Threads may share one: its caches hold only values that any of them would compute alike.
    """

    def __init__(self, proc: ProcFS, pid: int) -> None:
        self._proc = proc
        self._pid = pid
        self._mappings = read_maps(proc, pid)
        self._starts = [mapping.start for mapping in self._mappings]
        self._program = self._program_name()
        self._tables: dict[File, Tables | None] = {}
        self._segments: dict[File, list[Segment] | None] = {}
        self._frames: dict[int, list[Frame]] = {}

    def is_code(self, address: int) -> bool:
        return self._code_at(address) is not None

    def frames(self, address: int, *, returning: bool = True) -> list[Frame]:
        """Innermost first; empty where there is no code."""
        if returning:
            # The call itself may be the last instruction of its function.
            address -= 1
        if (frames := self._frames.get(address)) is None:
            if (mapping := self._code_at(address)) is None:
                return []
            if len(self._frames) >= _CACHED_ADDRESSES:
                self._frames.clear()
            frames = self._frames[address] = self._look_up(mapping, address)
        return list(frames)

    def image_of(self, address: int) -> str | None:
        """The path of the ELF file whose loaded segments, .bss included, hold the address."""
        # .bss is anonymous memory that follows the last mapping of its file.
        below = reversed(self._mappings[: bisect_right(self._starts, address)])
        file = next((each.file for each in below if each.file.inode), None)
        for code in self._mappings:
            if code.executable and code.file == file:
                if code.file not in self._segments:
                    self._segments[code.file] = self._parse(code.file, lambda fd: Elf(fd).segments)
                segments = self._segments[code.file] or []
                linked = _linked_address(segments, code, address)
                if linked is not None and any(
                    0 <= linked - each.address < each.memory_size for each in segments
                ):
                    return code.file.path
        return None

    def _code_at(self, address: int) -> Mapping | None:
        mapping = self._mappings[bisect_right(self._starts, address) - 1]
        return mapping if mapping.executable and mapping.start <= address < mapping.end else None

    def _look_up(self, mapping: Mapping, address: int) -> list[Frame]:
        file = mapping.file
        if file.path in ("[vdso]", "[vsyscall]"):
            # No function: once the vDSO is patched, its symbols point elsewhere.
            return [Frame("[vdso]")]
        if not file.inode:
            return [Frame(self._program)]
        if file not in self._tables:
            self._tables[file] = self._parse(file, tables_of)
        module = os.path.basename(file.path)
        if (tables := self._tables[file]) is None:
            return [Frame(self._program if file.path.startswith(_PSEUDO_FILES) else module)]
        linked = _linked_address(tables.segments, mapping, address)
        return [Frame(module)] if linked is None else tables.frames(module, linked)

    def _parse(self, file: File, parser: Callable[[int], _T]) -> _T | None:
        first = next(mapping for mapping in self._mappings if mapping.file == file)
        with suppress(OSError, *MALFORMED), open_mapped(self._proc, self._pid, first) as descriptor:
            return parser(descriptor)
        return None

    def _program_name(self) -> str:
        try:
            path = self._proc.link(f"{self._pid}/exe").removesuffix(DELETED)
        except OSError:
            path = next((each.file.path for each in self._mappings if each.file.inode), "")
        return os.path.basename(path)


def _linked_address(segments: list[Segment], code: Mapping, address: int) -> int | None:
    """Undoes the shift at which the file of an executable mapping was loaded."""
    code_end = code.offset + code.end - code.start
    for each in segments:
        if each.flags & PF_X and code.offset - each.file_size < each.offset < code_end:
            return address - code.start + code.offset - each.offset + each.address
    return None
