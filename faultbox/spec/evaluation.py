"""One test's copy of the spec, and the verdicts that running its functions can give."""

from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from faultbox.model.callback import Callback
from faultbox.model.errors import SpecError
from faultbox.model.live import Live
from faultbox.model.results import Outcome, TestEnded, Verdict
from faultbox.spec.calls import Context
from faultbox.spec.host import Host
from faultbox.spec.interpreter import Interpreter
from faultbox.spec.sources import Sources
from faultbox.spec.waiting import EndedOutsideError, Waiter


class Evaluation:
    def __init__(self, sources: Sources, live: Live) -> None:
        self._live = live
        self._context = Context(sources, quiet=True)
        self._waiter = Waiter(live.ended)
        self._interpreter = Interpreter(Host(self._context, self._waiter), self._waiter.ending)

    def call(self, callback: Callback) -> None:
        """Runs a function of the spec on this thread; the first call runs the top level before it.

        Raises TestEnded when that decides the verdict, and Live's own exceptions unchanged.
        Windows that are open then are left to the caller.
        """
        self._run_or_abandon(callback)

    def arrival(self) -> Future[None]:
        """Done once there is something for `serve` to do."""
        return self._waiter.arrival()

    def serve(self) -> None:
        """Between calls: runs what has been posted so far. Raises as `call` does."""
        self._run_or_abandon(None)

    def post(self, callback: Callback, *args: Any) -> Future[Any]:
        """From any thread: has `call` run a function when it next waits, or as it returns.

        An error in the function ends that `call`, and is the future's exception too.
        """
        return self._waiter.post(callback, args)

    def close(self) -> None:
        """Cancels what was posted and not yet run, and whatever is posted from now on."""
        self._waiter.close()

    def _run_or_abandon(self, callback: Callback | None) -> None:
        try:
            self._run(callback)
        except BaseException as error:
            self._waiter.abandon(error)
            raise

    def _run(self, callback: Callback | None) -> None:
        try:
            if self._context.live is None:
                self._interpreter.run_top_level()
                self._context.live, self._context.quiet = self._live, False
            if callback:
                self._interpreter.run_callback(callback)
            else:
                self._interpreter.run_posted()
        except EndedOutsideError as end:
            verdict = self._live.ended.result()
            raise TestEnded(replace(verdict, location=verdict.location or end.location)) from None
        except SpecError as error:
            reason = ". ".join(filter(None, (error.message, error.suggestion)))
            declared = (t.location for t in self._context.tests.values() if t.body == callback)
            location = error.location or next(declared, None)
            verdict = Verdict(Outcome.ERRORED, " ".join(reason.splitlines()), "error", location)
            raise TestEnded(verdict) from None
