"""Holds answers back until their time has come."""

import heapq
import itertools
import threading
import time
from collections.abc import Callable, Container
from typing import NamedTuple


class _Parked(NamedTuple):
    due_ns: int
    order: int
    owner: object
    resume: Callable[[], None]


class Parking:
    """Has a thread of its own while anything waits: an event loop's timers round to 1 ms."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._parked: list[_Parked] = []
        self._order = itertools.count()
        self._attended = False

    def park(self, owner: object, nanoseconds: int, resume: Callable[[], None]) -> None:
        with self._changed:
            due = time.monotonic_ns() + nanoseconds
            heapq.heappush(self._parked, _Parked(due, next(self._order), owner, resume))
            self._changed.notify()
            if not self._attended:
                self._attended = True
                threading.Thread(target=self._attend, name="parking", daemon=True).start()

    def release(self, owners: Container[object]) -> None:
        """Resumes at once all that these owners parked."""
        with self._changed:
            released = sorted(each for each in self._parked if each.owner in owners)
            self._parked = sorted(each for each in self._parked if each.owner not in owners)
            self._changed.notify()
        for each in released:
            each.resume()

    def _attend(self) -> None:
        while due := self._next_due():
            due.resume()

    def _next_due(self) -> _Parked | None:
        with self._changed:
            while self._parked:
                remaining = self._parked[0].due_ns - time.monotonic_ns()
                if remaining <= 0:
                    return heapq.heappop(self._parked)
                self._changed.wait(min(remaining / 1e9, 3600))
            self._attended = False
            return None
