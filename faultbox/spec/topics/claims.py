"""Properties and monitors: how far each has been judged, and where it must be judged next.

A point is a number of events: the trace as it was once that many had happened.
"""

from dataclasses import dataclass, field
from typing import Literal

import msgspec

from faultbox.model.callback import Callback
from faultbox.model.errors import Location
from faultbox.spec.judging import Reading
from faultbox.spec.topics.history import History, next_after
from faultbox.spec.topics.matchers import Matcher

MOMENTS = ("body_start", "body_end", "stable")
Anchor = Matcher | str
# The points at which each of the MOMENTS came.
Moments = dict[str, list[int]]


class Monitor(msgspec.Struct, eq=False):
    name: str
    on: Matcher
    location: Location | None
    # Under which the prelude keeps its functions and state.
    number: int = 0
    # The last event that it was given.
    seen: int = 0

    def __str__(self) -> str:
        return f'monitor "{self.name}"'


@dataclass(eq=False)
class Property:
    kind: Literal["eventually", "always", "terminate_when"]
    predicate: Callback
    location: Location | None
    start: Anchor | None = None
    end: Anchor | None = None
    registered_at: int = 0
    has_opened: bool = False
    has_answered: bool = False
    is_finished: bool = False
    # Whether a variable that the predicate uses may have changed since its last run.
    is_stale: bool = False
    # Whether its last run gave no answer.
    tripped: bool = False
    _opened_at: int | None = field(default=None, init=False)
    _closed_at: int = field(default=0, init=False)
    _last: Reading | None = field(default=None, init=False)

    def __str__(self) -> str:
        name = self.kind if self.kind == "terminate_when" else f"{self.kind}()"
        return f"{name} at {self.location}" if self.location else name

    def next_reading(self, history: History, moments: Moments, limit: int) -> Reading | None:
        """At the next point, up to `limit`, where the predicate's answer can differ."""
        while not self.is_finished:
            if self._opened_at is None:
                opening = self._opening(history, moments)
                if opening is None or opening > limit:
                    break
                self._opened_at, self.has_opened = opening, True
                return self._read_at(opening, limit)
            assert self._last
            closing = self._closing(history, moments, self._opened_at)
            last = limit if closing is None else min(limit, closing)
            changes = (next_after(each, self._last.horizon) for each in self._last.depends_on)
            if (point := min(filter(None, changes), default=last + 1)) <= last:
                return self._read_at(point, last)
            if self.is_stale and last >= self._last.horizon:
                return self._read_at(last, last)
            if closing is None or closing > limit:
                break
            self._opened_at, self._closed_at = None, closing
            self.is_finished = not isinstance(self.start, Matcher)
        return None

    def _read_at(self, point: int, last: int) -> Reading:
        self.is_stale &= point < last
        self.tripped = True
        self._last = Reading(point)
        return self._last

    def _opening(self, history: History, moments: Moments) -> int | None:
        if isinstance(self.start, Matcher):
            return next_after(history.matching(self.start), self._closed_at)
        if self.start is None:
            return self.registered_at
        since = self.registered_at if self.start == "stable" else 0
        return next_after(moments[self.start], since - 1)

    def _closing(self, history: History, moments: Moments, opened_at: int) -> int | None:
        """The last point inside the window."""
        if isinstance(self.end, Matcher):
            closer = next_after(history.matching(self.end), opened_at)
            return closer and closer - 1
        if self.end == "body_end":
            return next(iter(moments[self.end]), None)
        return next_after(moments[self.end], opened_at - 1) if self.end else None
