"""Crashes, power cuts, restarts and pauses within one test."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future

from faultbox.model.errors import FaultboxError, SpecError
from faultbox.model.results import Outcome, TestEnded, Verdict
from faultbox.run.ending import Ending
from faultbox.run.stack import Stack
from faultbox.targets.supervised import SupervisedTarget


class Outages:
    def __init__(self, stack: Stack, ending: Ending) -> None:
        self._stack = stack
        self._ending = ending
        self._paused: set[str] = set()
        self._workers: list[threading.Thread] = []
        # The restart that follows a `power_cut()` rule. Steps wait for it.
        self.recovery: Future[None] | None = None

    def target(self, service: str) -> SupervisedTarget:
        target = self._stack.targets[service]
        if not isinstance(target, SupervisedTarget) or not target.is_started:
            raise SpecError(f'service "{service}" is not one that Faultbox has started')
        return target

    def crash(self, service: str, lose_unsynced: bool) -> None:
        self.target(service).crash(lose_unsynced)
        self._paused.discard(service)

    def restart(self, service: str) -> Future[None]:
        return self._in_background(lambda: self._restart(service))

    def cut_power(self, service: str) -> None:
        """From the thread that decides the service's calls, which must stay free."""

        def cut() -> None:
            self.crash(service, lose_unsynced=True)
            self._restart(service)

        def report(done: Future[None]) -> None:
            if isinstance(error := done.exception(), TestEnded):
                self._ending.end(error.verdict)
            elif isinstance(error, FaultboxError):
                self._ending.fail(error)

        if self.recovery is None or self.recovery.done():
            self.recovery = self._in_background(cut)
            self.recovery.add_done_callback(report)

    def set_paused(self, service: str, paused: bool) -> None:
        if paused and service in self._paused:
            raise SpecError(f'service "{service}" is already paused')
        self.target(service).set_paused(paused)
        self._paused.add(service) if paused else self._paused.discard(service)

    def end(self) -> None:
        """Leaves nothing paused, and no restart under way."""
        for worker in self._workers:
            worker.join()
        for service in list(self._paused):
            with contextlib.suppress(FaultboxError):
                self.set_paused(service, False)

    def _restart(self, service: str) -> None:
        target = self.target(service)
        target.relaunch()
        try:
            self._stack.await_ready(target, self._ending.wait)
        except FaultboxError as error:
            # Not coming back after a crash is what such a test is there to find.
            reason = f"{error.message} again".replace(" while starting again", " while restarting")
            raise TestEnded(Verdict(Outcome.FAILED, reason, "assertion")) from error
        target.emit("service_ready", {})
        if target.watch:
            target.watch.begin_test()

    def _in_background(self, work: Callable[[], None]) -> Future[None]:
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()

        def run() -> None:
            try:
                work()
            except BaseException as error:
                done.set_exception(error)
            else:
                done.set_result(None)

        self._workers.append(threading.Thread(target=run, name="restart", daemon=True))
        self._workers[-1].start()
        return done
