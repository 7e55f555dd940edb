"""Finds struct members in the kernel's own description of its types."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

_STRUCT, _UNION, _FUNCTION = 4, 5, 12
_QUALIFIERS = (8, 9, 10, 11, 18)
# The bytes that follow a type's head, by kind: a fixed part, and a part for each item.
_TRAILERS = {
    1: (4, 0),
    3: (12, 0),
    4: (0, 12),
    5: (0, 12),
    6: (0, 8),
    13: (0, 8),
    14: (4, 0),
    15: (0, 12),
    17: (4, 0),
    19: (0, 12),
}
_THREE_WORDS = struct.Struct("=III")


class _Type(NamedTuple):
    kind: int
    items: int
    target: int
    trailer: int


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (struct.error, IndexError, ValueError) as error:
        raise ValueError(f"the kernel's BTF cannot be read: {error}") from error


class KernelTypes:
    """Raises ValueError for what it cannot follow, such as a later format."""

    @_reading()
    def __init__(self, btf: bytes) -> None:
        head, types_at, types_size, strings_at = struct.unpack_from("=4xIIII", btf)
        self._btf = btf
        self._strings = head + strings_at
        self._types = [_Type(0, 0, 0, 0)]
        self._structs: dict[str, int] = {}
        self._functions: dict[str, int] = {}
        position = head + types_at
        while position < head + types_at + types_size:
            name, info, target = _THREE_WORDS.unpack_from(btf, position)
            found = _Type(info >> 24 & 0x1F, info & 0xFFFF, target, position + 12)
            if found.kind == _STRUCT:
                self._structs.setdefault(self._text(name), len(self._types))
            elif found.kind == _FUNCTION:
                self._functions.setdefault(self._text(name), len(self._types))
            self._types.append(found)
            fixed, each = _TRAILERS.get(found.kind, (0, 0))
            position = found.trailer + fixed + each * found.items

    def struct_id(self, name: str) -> int | None:
        return self._structs.get(name)

    def function_id(self, name: str) -> int | None:
        return self._functions.get(name)

    @_reading()
    def offset(self, struct_name: str, member: str) -> int | None:
        """In bytes. Looks inside anonymous structs and unions."""
        pending, seen = [(self._structs.get(struct_name, 0), 0)], set()
        while pending:
            number, start = pending.pop()
            if number in seen:
                continue
            seen.add(number)
            kind, items, target, trailer = self._types[number]
            if kind in _QUALIFIERS:
                pending.append((target, start))
            for index in range(items if kind in (_STRUCT, _UNION) else 0):
                name, inner, bits = _THREE_WORDS.unpack_from(self._btf, trailer + 12 * index)
                at: int = start + (bits & 0xFFFFFF) // 8
                if not name:
                    pending.append((inner, at))
                elif self._text(name) == member:
                    return at
        return None

    def _text(self, offset: int) -> str:
        start = self._strings + offset
        return self._btf[start : self._btf.index(0, start)].decode()
