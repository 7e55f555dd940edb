"""The services of one test: started in dependency order, stopped in reverse."""

import asyncio
import contextlib
import logging

from faultbox.linux.watch.watch import Watch
from faultbox.model.errors import Code, FaultboxError, LaunchError, SpecError
from faultbox.model.quantities import format_seconds
from faultbox.protocols import readiness
from faultbox.run.ending import Ending
from faultbox.targets.base import Surroundings, Target
from faultbox.targets.injector import Injector
from faultbox.targets.registry import create_target

# A program with nothing to probe gets this long to fail at its start.
_UNPROBED_START = 0.05
_log = logging.getLogger(__name__)


class Stack:
    def __init__(self, surroundings: Surroundings, ending: Ending) -> None:
        services = surroundings.suite.services
        self.targets = {name: create_target(each, surroundings) for name, each in services.items()}
        self.started: list[Target] = []
        self.ready: list[Target] = []
        self._loop = surroundings.loop
        self._ending = ending

    def start(self) -> None:
        try:
            for target in self.targets.values():
                target.prepare()
            for target in self.targets.values():
                _log.debug("starting %s", target.service.name)
                self.started.append(target)
                target.start()
                self._await_ready(target)
                target.confirm_ready()
                target.settle()
                target.emit("service_ready", {})
                self.ready.append(target)
        except FaultboxError as error:
            error.location = error.location or target.service.location
            raise
        # Only now, since one service's start-up may include answering the next one's.
        for watch in self._watches():
            watch.begin_test()

    def end_test(self) -> None:
        for watch in self._watches():
            watch.end_test()

    def injector(self, service: str) -> Injector:
        if injector := self.targets[service].injector:
            return injector
        raise SpecError(f'service "{service}" cannot take syscall faults')

    def settle(self) -> None:
        for target in self.started:
            target.settle()

    def stop(self) -> None:
        _log.debug("stopping the services")
        with contextlib.ExitStack() as stops:
            for target in self.started:
                stops.callback(target.stop)

    def _watches(self) -> list[Watch]:
        return [target.watch for target in self.started if target.watch]

    def _await_ready(self, target: Target) -> None:
        service = target.service
        if service.healthcheck.kind == "ready" and not service.interfaces:
            self._ending.wait(target.crashed, timeout=_UNPROBED_START)
            # A job that has done its work is no failure to start.
            if target.crashed.done() and target.crashed.result().status:
                raise _died(target)
            return
        probing = asyncio.run_coroutine_threadsafe(_probe_until_ready(target), self._loop)
        try:
            self._ending.wait(probing, target.crashed)
        finally:
            probing.cancel()
        if target.crashed.done():
            raise _died(target)
        if problem := probing.result():
            raise LaunchError(
                f'service "{service.name}" was not ready within '
                f"{format_seconds(service.healthcheck.timeout)}: {problem}",
                "Check its port and healthcheck, or allow more time with timeout=."
                + last_words(target),
                code=Code.HEALTHCHECK_TIMEOUT,
            )


def last_words(target: Target) -> str:
    lines = target.last_lines()
    return "\n  ".join(["\nIts last lines:", *lines]) if lines else ""


def _died(target: Target) -> LaunchError:
    return LaunchError(
        f'service "{target.service.name}" {target.crashed.result()} while starting',
        last_words(target).lstrip() or "It printed nothing.",
    )


async def _probe_until_ready(target: Target) -> str:
    """Empty once the service is ready; the last probe's problem if time runs out first."""
    service = target.service
    problem, pause = "no answer", 0.001
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(service.healthcheck.timeout):
            while problem := await readiness.check(
                service.healthcheck, service.interfaces, target.endpoint
            ):
                await asyncio.sleep(pause)
                pause = min(pause * 1.2, 0.05)
    return problem
