"""Ends a test from outside its body: a timeout, an interrupt, or a failure of Faultbox itself."""

import asyncio
import concurrent.futures
import contextlib
import math
import signal
import time
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from types import FrameType
from typing import Any

from faultbox.linux.interrupts import interrupt_signals
from faultbox.model.errors import FaultboxError, LaunchError
from faultbox.model.live import SIGNAL_LATENCY
from faultbox.model.quantities import format_seconds
from faultbox.model.results import Diagnostic, Outcome, TestEnded, Verdict

INTERRUPTED = Verdict(Outcome.INCONCLUSIVE, "interrupted")


class Ending:
    """The first verdict to arrive stands. Thread-safe."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.future: Future[Verdict] = Future()
        # Kept apart, because it overrules even a verdict that came first.
        self.error: FaultboxError | None = None
        self._loop = loop

    def end(self, verdict: Verdict) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_result(verdict)

    def fail(self, error: FaultboxError) -> None:
        self.error = self.error or error
        self.end(errored(error))

    def wait(self, *futures: Future[Any], timeout: float | None = None) -> None:
        """Returns when one of the futures is done; raises if the test ends first."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while (left := deadline - time.monotonic()) > 0:
            awaited = [self.future, *futures]
            if concurrent.futures.wait(awaited, min(left, SIGNAL_LATENCY), "FIRST_COMPLETED").done:
                break
        if self.future.done():
            raise TestEnded(self.future.result())

    @contextlib.contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        reason = f"the test did not finish within {format_seconds(seconds)}"

        async def expire() -> None:
            await asyncio.sleep(seconds)
            self.end(Verdict(Outcome.INCONCLUSIVE, reason, "timeout"))

        timer = asyncio.run_coroutine_threadsafe(expire(), self._loop)
        try:
            yield
        finally:
            timer.cancel()


class Interrupts:
    """While entered, Ctrl-C ends the current test instead of the process."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.received = False
        self._loop = loop
        self._current: Ending | None = None

    def __enter__(self) -> "Interrupts":
        wanted = interrupt_signals()
        self._before = {number: signal.signal(number, self._handle) for number in wanted}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def new_ending(self) -> Ending:
        self._current = ending = Ending(self._loop)
        if self.received:
            ending.end(INTERRUPTED)
        return ending

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.received = True
        if self._current:
            # Not here: the interrupted code may hold the future's lock.
            self._loop.call_soon_threadsafe(self._current.end, INTERRUPTED)


def errored(error: FaultboxError) -> Verdict:
    starting = isinstance(error, LaunchError)
    return Verdict(
        Outcome.ERRORED, error.message, "service_start" if starting else "error", error.location
    )


def diagnostic_of(error: FaultboxError) -> Diagnostic:
    return Diagnostic("error", error.code, error.message, error.suggestion)
