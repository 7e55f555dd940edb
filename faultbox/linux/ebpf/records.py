"""The records of bpf/watch.c."""

import struct
from enum import IntEnum
from typing import NamedTuple

_HEAD = struct.Struct("=Q6I32s")
_SITE = struct.Struct("=33Q")


class Kind(IntEnum):
    CLOCK = 0
    ENTROPY = 1
    CONNECTION = 2
    DATAGRAM = 3
    FILE_CHANGE = 4


class Record(NamedTuple):
    key: int
    service: int
    phase: int
    kind: int
    nr: int
    process: int
    thread: int
    raw_values: bytes
    site: tuple[int, ...]
    rest: bytes

    @classmethod
    def parse(cls, data: bytes) -> "Record":
        tail = (_SITE.unpack_from(data, _HEAD.size), data[_HEAD.size + _SITE.size :])
        return cls._make(_HEAD.unpack_from(data) + tail)

    @property
    def values(self) -> tuple[int, ...]:
        return struct.unpack("=4q", self.raw_values)

    @property
    def path(self) -> bytes | None:
        """Of a file change; None if the kernel could not spell it out."""
        name, *folders = self.rest.split(b"\0")
        if self.values[0] < 0:
            return None
        if name.startswith(b"/"):
            return name
        return b"/".join([*reversed(folders), name])
