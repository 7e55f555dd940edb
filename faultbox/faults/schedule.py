"""Releases the events that are pending at once in an order that the record of choices picks."""

import asyncio
import re
import threading
from collections.abc import Callable
from typing import NamedTuple

from faultbox.faults.choices import ChoiceRecord, derive_seed

# At each release: which event went, counting from the newest, and how many were pending.
# So all zeros let one chain of events run to its end before the next begins.
ORDER, WIDTH = "schedule", "schedule width"
# And a digest of what that event was, since events that race can arrive in another order.
EVENT = "schedule event"
# With fewer events pending than branches, how long to wait for another.
_QUIET = 0.03
# The same in a replay, which knows that another is coming.
_EXPECTED = 2.0


class _Pending(NamedTuple):
    service: str
    what: str
    release: Callable[[], None]
    mark: int


class Gate:
    """Open except inside parallel(). `hold` and `branches_changed` work from any thread."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        choices: ChoiceRecord,
        on_release: Callable[[str, str], None],
    ) -> None:
        self._loop = loop
        self._choices = choices
        self.exempt: set[str] = set()
        self._counting = threading.Lock()
        self._on_release = on_release
        # Those that have not finished. The test's own body counts as one.
        self._branches = 1
        self._pending: list[_Pending] = []
        self._timer: asyncio.TimerHandle | None = None
        # Each is dropped once the run has departed from it.
        self._followed = {WIDTH, EVENT}

    def holds(self, service: str) -> bool:
        return self._branches > 1 and service not in self.exempt

    def hold(self, service: str, what: str, release: Callable[[], None]) -> None:
        """`release` is called on the loop's thread."""
        self._loop.call_soon_threadsafe(self._arrive, service, what, release)

    def branches_changed(self, by: int) -> None:
        with self._counting:
            self._branches += by
        self._loop.call_soon_threadsafe(self._review)

    def open_for_good(self) -> None:
        self.branches_changed(-(1 << 30))

    def _arrive(self, service: str, what: str, release: Callable[[], None]) -> None:
        # Without digits, which may be ports or ids.
        mark = derive_seed(0, re.sub(r"\d+", "", f"{service} {what}"))
        self._pending.append(_Pending(service, what, release, mark))
        self._review()

    def _review(self) -> None:
        if self._timer:
            self._timer.cancel()
        while self._pending and self._branches <= 1:
            self._pending.pop(0).release()
        if not self._pending:
            return
        width = self._expected(WIDTH)
        if len(self._pending) < (width or 0) or not self._candidates():
            self._timer = self._loop.call_later(_EXPECTED, self._give_up)
        elif len(self._pending) < max(width or 0, self._branches):
            # In a replay too, so that the last release has its effect before the next.
            self._timer = self._loop.call_later(_QUIET, self._release)
        else:
            self._release()

    def _expected(self, point: str) -> int | None:
        return self._choices.expected(point) if point in self._followed else None

    def _candidates(self) -> list[int]:
        """The positions of the pending events that the record allows next."""
        wanted = self._expected(EVENT)
        return [at for at, each in enumerate(self._pending) if wanted in (None, each.mark)]

    def _give_up(self) -> None:
        self._followed.discard(EVENT)
        if len(self._pending) < (self._expected(WIDTH) or 0):
            self._followed.discard(WIDTH)
        self._release()

    def _release(self) -> None:
        width = self._expected(WIDTH) or len(self._pending)
        self._choices.note(WIDTH, width)
        picked = width - 1 - self._choices.pick(ORDER, width)
        event = self._pending.pop(min(self._candidates(), key=lambda at: abs(at - picked)))
        self._choices.note(EVENT, event.mark)
        self._on_release(event.service, event.what)
        event.release()
        self._review()
