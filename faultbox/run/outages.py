"""Crashes, power cuts, restarts and pauses within one test."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from faultbox.model.errors import FaultboxError, LaunchError, SpecError
from faultbox.model.results import Outcome, TestEnded, Verdict
from faultbox.run.ending import Ending
from faultbox.run.stack import Stack, last_words
from faultbox.targets.supervised import SupervisedTarget

NOT_BACK = "did not come back"
_MOST_CUT_STARTS = 10


class _CutAgain(Exception):  # noqa: N818 (the service is started once more)
    pass


class Outages:
    def __init__(self, stack: Stack, ending: Ending) -> None:
        self._stack = stack
        self._ending = ending
        self._paused: set[str] = set()
        self._workers: list[threading.Thread] = []
        self._lock = threading.Lock()
        # The services that are on their way back, each with whether a rule has cut its power since.
        self._returning: dict[str, Future[None]] = {}
        # The restarts that follow `power_cut()` rules. Steps wait for them.
        self.recovery: Future[None] | None = None

    def target(self, service: str) -> SupervisedTarget:
        target = self._stack.targets[service]
        if not isinstance(target, SupervisedTarget) or not target.is_started:
            raise SpecError(f'service "{service}" is not one that Faultbox has started')
        return target

    def is_running(self, service: str) -> bool:
        link = self.target(service).link
        return bool(link and not link.exited.done()) and service not in self._paused

    def crash(self, service: str, lose_unsynced: bool) -> None:
        if self.recovery:
            self._ending.wait(self.recovery)
        self._crash(service, lose_unsynced)

    def restart(self, service: str) -> Future[None]:
        return self._in_background(lambda: self._restart(service))

    def cut_power(self, service: str) -> None:
        """From the thread that decides the service's calls, which must stay free."""

        def cut(earlier: Future[None] | None) -> None:
            self._crash(service, lose_unsynced=True)
            self._restart(service)
            if earlier:
                earlier.result()

        def report(done: Future[None]) -> None:
            if isinstance(error := done.exception(), TestEnded):
                self._ending.end(error.verdict)
            elif isinstance(error, FaultboxError):
                self._ending.fail(error)

        with self._lock:
            if service not in self._returning:
                self._returning[service] = Future()
                self.recovery = self._in_background(partial(cut, self.recovery))
                self.recovery.add_done_callback(report)
            elif not self._returning[service].done():
                self._returning[service].set_result(None)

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

    def _crash(self, service: str, lose_unsynced: bool) -> None:
        self.target(service).crash(lose_unsynced)
        self._paused.discard(service)

    def _restart(self, service: str) -> None:
        """Rules stay armed, so the power may fail again while the service starts."""
        target = self.target(service)
        for _ in range(_MOST_CUT_STARTS):
            with self._lock:
                cut = self._returning[service] = Future()
            target.relaunch()
            with contextlib.suppress(_CutAgain):
                self._await_ready(target, cut)
            with self._lock:
                if not cut.done():
                    del self._returning[service]
                    return
            self._crash(service, lose_unsynced=True)
        raise SpecError(
            f'power_cut() stopped "{service}" in each of {_MOST_CUT_STARTS} starts in a row',
            "Rules stay armed over a restart. Narrow this one with nth= or path=.",
        )

    def _await_ready(self, target: SupervisedTarget, cut: Future[None]) -> None:
        def wait(*futures: Future[Any], timeout: float | None = None) -> None:
            self._ending.wait(cut, *futures, timeout=timeout)
            if cut.done():
                raise _CutAgain

        try:
            self._stack.await_ready(target, wait)
        except LaunchError as error:
            # Not coming back after a crash is what such a test is there to find.
            name = f'service "{target.service.name}"'
            reason = f"{name} {NOT_BACK}: it{error.message.removeprefix(name)}"
            # The last lines of one that died are in its diagnostic.
            reason += "" if target.crashed.done() else last_words(target)
            raise TestEnded(Verdict(Outcome.FAILED, reason, "assertion")) from error
        target.confirm_ready()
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
