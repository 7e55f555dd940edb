"""A test's events in memory, indexed by matcher. Only a test that asks about them has one."""

import threading
from bisect import bisect_right
from collections.abc import Callable

import msgspec

from faultbox.model.errors import SpecError
from faultbox.model.events import Event
from faultbox.spec.calls import Context
from faultbox.spec.topics.event_filter import EventFilter
from faultbox.spec.topics.matchers import Matcher

POLL_SECONDS = 0.02


class _Index(msgspec.Struct):
    matches: Callable[[Event], bool]
    numbers: list[int] = msgspec.field(default_factory=list)


class History:
    """The branches of parallel() share it."""

    def __init__(self, context: Context) -> None:
        assert context.live
        # The event numbered n is at n - 1.
        self.events: list[Event] = []
        self._live = context.live
        self._services = context.services
        self._contract = context.contract
        self._indexes: dict[Matcher, _Index] = {}
        self._lock = threading.Lock()

    def refresh(self) -> int:
        """Takes in what is new or in flight, and returns the number of events."""
        with self._lock:
            new = list(self._live.events(len(self.events)))
            self.events += new
            for index in self._indexes.values():
                index.numbers += [event.seq for event in filter(index.matches, new)]
            return len(self.events)

    def matching(self, matcher: Matcher) -> list[int]:
        """The events' numbers, in a list that `refresh` extends."""
        with self._lock:
            if (index := self._indexes.get(matcher)) is None:
                index = self._indexes[matcher] = _Index(self._compile(matcher))
                index.numbers += [event.seq for event in filter(index.matches, self.events)]
            return index.numbers

    def select(self, numbers: list[int], after: int, up_to: int, most: int = 0) -> list[Event]:
        first, end = bisect_right(numbers, after), bisect_right(numbers, up_to)
        return [self.events[n - 1] for n in numbers[first : min(end, first + (most or end))]]

    def blind_spot(self, matcher: Matcher) -> tuple[str, str] | None:
        return self._filter(matcher).blind_spot(self._contract) if matcher.globs else None

    def _compile(self, matcher: Matcher) -> Callable[[Event], bool]:
        if matcher.kind == "event":
            return self._filter(matcher).matches
        parts = [self._compile(part) for part in matcher.parts]
        combine = all if matcher.kind == "all" else any
        return lambda event: combine(part(event) for part in parts)

    def _filter(self, matcher: Matcher) -> EventFilter:
        try:
            return EventFilter(dict(matcher.globs), self._services, self._live)
        except SpecError as error:
            error.location = matcher.location
            raise


def next_after(numbers: list[int], point: int) -> int | None:
    position = bisect_right(numbers, point)
    return numbers[position] if position < len(numbers) else None


def history_of(context: Context) -> History:
    return context.state(History, lambda: History(context))
