"""Regular expressions that step over small, whole RESP values, so that C does the counting."""

import re
from collections.abc import Iterable
from itertools import islice

_SMALL_READ = 4096


class NotRespError(Exception):
    """The bytes cannot be followed."""


def _short_bulk() -> bytes:
    """A string of under 100 bytes. An expression cannot count, so each length is spelled out."""
    by_first_digit = [rb"0\r\n"]
    for first in range(1, 10):
        longer = (rb"%d\r\n.{%d}" % (second, first * 10 + second) for second in range(10))
        by_first_digit.append(rb"%d(?:\r\n.{%d}|%b)" % (first, first, b"|".join(longer)))
    return rb"\$(?:%b)\r\n" % b"|".join(by_first_digit)


def _runs_of(value: bytes) -> re.Pattern[bytes]:
    """Group 1 swallows the rest at the first misfit, so that a search never skips ahead."""
    return re.compile(value + rb"|(.+)", re.DOTALL)


def short_commands(except_for: Iterable[str]) -> re.Pattern[bytes]:
    names = b"|".join(rb"%d\r\n(?i:%b)" % (len(name), name.encode()) for name in sorted(except_for))
    bodies = b"|".join(rb"%d\r\n(?>%b){%d}+" % (size, _short_bulk(), size) for size in range(1, 7))
    return _runs_of(rb"\*(?!.\r\n\$(?:%b))(?:%b)" % (names, bodies))


SHORT_SCALARS = _runs_of(rb"[-+:_,#(][^\n]*+\n|%b|\$-1\r\n" % _short_bulk())


def step_over(values: re.Pattern[bytes], data: bytes, start: int, most: int) -> tuple[int, int]:
    """How many values are at `start`, and where they end."""
    first = values.match(data, start)
    if not first or first.lastindex:
        return 0, start
    if most == 1 or first.end() == len(data):
        return 1, first.end()
    if len(data) - start <= _SMALL_READ:
        # Makes no object for a value, but cannot stop early.
        rests = values.findall(data, first.end())
        if (count := len(rests) + (not rests[-1])) <= most:
            return count, len(data) - len(rests[-1])
    found = list(islice(values.finditer(data, start), most))
    last = found[-1]
    return (len(found) - 1, last.start()) if last.lastindex else (len(found), last.end())


_HEADER = re.compile(rb".(0|-?[1-9][0-9]{0,17})\r\n")


def size_in(header: bytes) -> int:
    if not (found := _HEADER.fullmatch(header)):
        raise NotRespError
    return int(found[1])
