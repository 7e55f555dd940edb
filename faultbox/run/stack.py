"""The services of one test: started in dependency order, stopped in reverse."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator

from faultbox.linux.watch.watch import Watch
from faultbox.model.callback import Callback
from faultbox.model.errors import Code, FaultboxError, LaunchError, SpecError
from faultbox.model.quantities import format_seconds
from faultbox.model.services import PROXY_HOST, Service
from faultbox.protocols import readiness
from faultbox.run.callbacks import Callbacks
from faultbox.run.ending import Ending
from faultbox.targets.base import Surroundings, Target
from faultbox.targets.injector import Injector
from faultbox.targets.registry import create_target

# A program with nothing to probe gets this long to fail at its start.
_UNPROBED_START = 0.05
_log = logging.getLogger(__name__)


class Stack:
    def __init__(self, surroundings: Surroundings, ending: Ending, kept: dict[str, Target]) -> None:
        """`kept` holds the reused services between tests."""
        self.targets = surroundings.peers
        self.started: list[Target] = []
        self.ready: list[Target] = []
        self._surroundings = surroundings
        self._loop = surroundings.loop
        self._ending = ending
        self._wait = ending.wait
        self._kept = kept
        self._reusable: list[Target] = []

    def start(self, call: Callable[[Callback], None], callbacks: Callbacks) -> None:
        """`call` runs a service's seed or reset function."""
        self._wait = callbacks.serve_until
        services = self._surroundings.suite.services.values()
        for service in services:
            with _blaming(service):
                self.targets[service.name] = target = self._obtain(service)
                target.post = callbacks.post
                target.announce()
            for interface in service.interfaces:
                if interface.proxy_port:
                    self._surroundings.addresses.add(interface, [PROXY_HOST], interface.proxy_port)
        for service in services:
            with _blaming(service):
                self._bring_up(self.targets[service.name], call)
        # Only now, since one service's start-up may include answering the next one's.
        for watch in self._watches():
            watch.begin_test()

    def end_test(self) -> None:
        for watch in self._watches():
            watch.end_test()

    def injector(self, service: str) -> Injector:
        if self.targets[service] not in self.started:
            raise SpecError(f'service "{service}" has not started yet')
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
                if target in self._reusable:
                    self._kept[target.service.name] = target
                stops.callback(target.suspend if target in self._reusable else target.stop)

    def _obtain(self, service: Service) -> Target:
        if kept := self._kept.get(service.name):
            if kept.can_resume(self._surroundings):
                kept.surroundings = self._surroundings
                return kept
            self._kept.pop(service.name).stop()
        target = create_target(service, self._surroundings)
        target.prepare()
        return target

    def _bring_up(self, target: Target, call: Callable[[Callback], None]) -> None:
        service = target.service
        _log.debug("starting %s", service.name)
        resumed = self._kept.pop(service.name, None) is target
        self.started.append(target)
        target.resume() if resumed else target.start()
        target.is_started = True
        self.await_ready(target, self._wait)
        target.confirm_ready()
        target.settle()
        target.emit("service_ready", {})
        self.ready.append(target)
        if preparation := (service.reset or service.seed) if resumed else service.seed:
            call(preparation)
        # Not before: a service that failed to start or to reset must not be handed on.
        if service.reuse:
            self._reusable.append(target)

    def _watches(self) -> list[Watch]:
        return [target.watch for target in self.started if target.watch]

    def await_ready(self, target: Target, wait: Callable[..., None]) -> None:
        service = target.service
        if target.lives_in_faultbox:
            return  # It listens already, and a probe would count as a request.
        if service.healthcheck.kind == "ready" and not service.interfaces:
            wait(target.crashed, timeout=_UNPROBED_START)
            # A job that has done its work is no failure to start.
            if target.crashed.done() and target.crashed.result().status:
                raise _died(target)
            return
        probing = asyncio.run_coroutine_threadsafe(_probe_until_ready(target), self._loop)
        try:
            wait(probing, target.crashed)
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


@contextlib.contextmanager
def _blaming(service: Service) -> Iterator[None]:
    try:
        yield
    except FaultboxError as error:
        error.location = error.location or service.location
        raise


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
