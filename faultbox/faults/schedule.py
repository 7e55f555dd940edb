"""Releases the events that are pending at once in an order that the record of choices picks."""

import asyncio
import threading
from collections.abc import Callable

from faultbox.faults.choices import ChoiceRecord

# At each release: which event went, counting from the newest, and how many were pending.
# So all zeros let one chain of events run to its end before the next begins.
ORDER, WIDTH = "schedule", "schedule width"
# With fewer events pending than branches, how long to wait for another.
_QUIET = 0.03
# The same in a replay, which knows that another is coming.
_EXPECTED = 2.0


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
        self._pending: list[tuple[str, str, Callable[[], None]]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._follows_record = True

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
        self._pending.append((service, what, release))
        self._review()

    def _review(self) -> None:
        if self._timer:
            self._timer.cancel()
        while self._pending and self._branches <= 1:
            self._pending.pop(0)[2]()
        if not self._pending:
            return
        expected = self._choices.expected(WIDTH) if self._follows_record else None
        if len(self._pending) >= (expected or self._branches):
            self._release(expected or len(self._pending))
        else:
            self._timer = self._loop.call_later(_EXPECTED if expected else _QUIET, self._give_up)

    def _give_up(self) -> None:
        self._follows_record &= self._choices.expected(WIDTH) is None
        self._release(len(self._pending))

    def _release(self, width: int) -> None:
        self._choices.note(WIDTH, width)
        service, what, release = self._pending.pop(width - 1 - self._choices.pick(ORDER, width))
        self._on_release(service, what)
        release()
        self._review()
