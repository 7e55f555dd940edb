"""One thing that happened in a test."""

import time
from functools import lru_cache

import msgspec

from faultbox.model.quantities import SECOND


class Event(msgspec.Struct, array_like=True, gc=False):
    seq: int
    time_ns: int
    type: str
    event_type: str
    service: str
    fields: dict[str, str]
    vector_clock: dict[str, int]

    @property
    def timestamp(self) -> str:
        """RFC 3339, in UTC, with nanoseconds."""
        seconds, nanoseconds = divmod(self.time_ns, SECOND)
        return f"{_format_second(seconds)}.{nanoseconds:09d}Z"


@lru_cache(maxsize=4)
def _format_second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))
