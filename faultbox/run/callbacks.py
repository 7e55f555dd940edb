"""Answers the dynamic routes of mocks while the test waits outside the spec's own functions."""

import time
from concurrent.futures import Future
from typing import Any

from faultbox.run.ending import Ending
from faultbox.spec import Evaluation


class Callbacks:
    def __init__(self, evaluation: Evaluation, ending: Ending, time_limit: float) -> None:
        self.post = evaluation.post
        self._evaluation = evaluation
        self._ending = ending
        self._time_limit = time_limit

    def serve_until(self, *futures: Future[Any], timeout: float | None = None) -> None:
        """Like `Ending.wait`, but runs what is posted meanwhile."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            arrival = self._evaluation.arrival()
            self._ending.wait(arrival, *futures, timeout=timeout)
            if arrival.done():
                with self._ending.within(self._time_limit):
                    self._evaluation.serve()
            timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
            if timeout == 0 or any(future.done() for future in futures):
                return
