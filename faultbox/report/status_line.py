"""A line at the foot of a terminal that shows how far a long run has come."""

import contextlib
import logging
import os
import sys
import threading
import time
from typing import Any, Self

from faultbox.model.results import TestResult

_QUIET_SECONDS = 1.0
_REDRAW_SECONDS = 0.25


class StatusLine:
    """Stands in for stderr, to wipe itself before anything else is written. Needs no escapes."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._done = self._failed = self._runs = 0
        self._stream, self._pid = sys.stderr, os.getpid()
        self._lock, self._over = threading.RLock(), threading.Event()
        self._ticker = threading.Thread(target=self._tick, name="status line", daemon=True)
        self._is_shown = self._is_mid_line = False

    def __enter__(self) -> Self:
        """Before workers are forked, so that what they print wipes the line too."""
        debugging = logging.getLogger("faultbox").isEnabledFor(logging.DEBUG)
        is_terminal = self._stream and self._stream.isatty() and os.environ.get("TERM") != "dumb"
        if is_terminal and not debugging:
            sys.stderr = self
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        if sys.stderr is self:
            self._ticker.start()

    def stop(self) -> None:
        self._over.set()
        if self._ticker.is_alive():
            self._ticker.join()
        with contextlib.suppress(OSError):
            if self._is_shown:
                self._wipe()
        sys.stderr = self._stream

    def count(self, result: TestResult) -> None:
        self._done += 1
        self._failed += result.verdict.outcome.is_failure
        self._runs = 0

    def count_run(self) -> None:
        """One of the many runs of a leaf."""
        self._runs += 1

    def write(self, text: str) -> int:
        # A forked worker cannot tell whether the line is shown, and its lock may be stuck.
        in_worker = os.getpid() != self._pid
        with contextlib.nullcontext() if in_worker else self._lock:
            may_be_shown = not self._is_mid_line if in_worker else self._is_shown
            if may_be_shown:
                self._wipe()
            self._is_mid_line = not text.endswith("\n")
            return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _tick(self) -> None:
        began, pause = time.monotonic(), _QUIET_SECONDS
        with contextlib.suppress(OSError):
            while not self._over.wait(pause):
                pause = _REDRAW_SECONDS
                with self._lock:
                    if not self._is_mid_line:
                        self._draw(self._text(int(time.monotonic() - began)))
                        self._is_shown = True

    def _text(self, seconds: int) -> str:
        # A leaf can split as it runs.
        parts = [f"Running: {self._done} of {max(self._total, self._done)} done"]
        parts += [f"{self._failed} failed"] if self._failed else []
        parts += [f"run {self._runs + 1}"] if self._runs else []
        return ", ".join([*parts, f"{seconds // 60}:{seconds % 60:02d}"])

    def _wipe(self) -> None:
        self._is_shown = False
        self._draw("")

    def _draw(self, text: str) -> None:
        """Past the stream's buffer, whose lock a fork must never find held."""
        descriptor = self._stream.fileno()
        width = (os.get_terminal_size(descriptor).columns or 80) - 1
        os.write(descriptor, f"\r{text[:width]:<{width}}\r".encode())
