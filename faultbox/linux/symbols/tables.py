"""All the names in one file, parsed once for every process that maps it."""

import os
import threading
from contextlib import suppress

from faultbox.linux.symbols.elf import MALFORMED, Elf
from faultbox.linux.symbols.go import GoSymbols
from faultbox.linux.symbols.go_layout import find_line_table
from faultbox.linux.symbols.native import NativeSymbols
from faultbox.model.observations import Frame

_CACHED_FILES = 32


class Tables:
    """Keeps no descriptor."""

    def __init__(self, elf: Elf) -> None:
        self.segments = elf.segments
        self._go: GoSymbols | None = None
        self._native: NativeSymbols | None = None
        with suppress(*MALFORMED):
            if table := find_line_table(elf):
                self._go = GoSymbols(elf, table)
        with suppress(*MALFORMED):
            self._native = NativeSymbols(elf)

    def frames(self, module: str, address: int) -> list[Frame]:
        with suppress(*MALFORMED):
            if self._go and (functions := self._go.functions(address)):
                return [Frame(module, name, True, in_library) for name, in_library in functions]
            if self._native:
                return [Frame(module, self._native.function(address))]
        return [Frame(module)]


_lock = threading.Lock()
# The least recently used comes first.
_cache: dict[tuple[int, ...], Tables] = {}


def tables_of(descriptor: int) -> Tables:
    status = os.fstat(descriptor)
    identity = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
    with _lock:
        tables = _cache.pop(identity) if identity in _cache else Tables(Elf(descriptor))
        _cache[identity] = tables
        if len(_cache) > _CACHED_FILES:
            del _cache[next(iter(_cache))]
        return tables
