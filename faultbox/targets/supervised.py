"""A service that Faultbox starts behind a shim, as a program or as a container."""

import concurrent.futures
import contextlib
import os
import signal
import time
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from faultbox.faults.coverage import DURABILITY, FilterTooNarrow
from faultbox.faults.engine import RuleEngine
from faultbox.linux.files import real_path
from faultbox.linux.seccomp import build_filter
from faultbox.linux.shim_link import ShimFailure, ShimLink
from faultbox.linux.wire import Identity
from faultbox.model.errors import FaultboxError, LaunchError, SpecError
from faultbox.model.observations import Territory
from faultbox.model.places import Places
from faultbox.model.quantities import format_duration
from faultbox.model.results import ServiceLog
from faultbox.model.services import TEST_DRIVER, Interface, Service, Stream
from faultbox.targets.base import Exit, Surroundings, Target
from faultbox.targets.controls import Controls
from faultbox.targets.decoders import line_decoder
from faultbox.targets.gating import FileGate
from faultbox.targets.injector import Injector
from faultbox.targets.output import Output
from faultbox.targets.proxy_addresses import ProxyAddresses, given_to
from faultbox.targets.redirect import Redirector
from faultbox.targets.taps import Connections, Tap

STOP_GRACE = 2.0
_POLL = 0.001
_STREAMS: tuple[Stream, ...] = ("stdout", "stderr")


class SupervisedTarget(Target):
    def __init__(self, service: Service, surroundings: Surroundings) -> None:
        super().__init__(service, surroundings)
        self.link: ShimLink | None = None
        self._outputs = {s: Output(surroundings.loop, self._line_observer(s)) for s in _STREAMS}
        self._filtered = surroundings.filters[service.name]
        self._proxying: Redirector | ProxyAddresses | None = None
        self._controls: Controls | None = None
        self._seccomp_filter = b""
        self._last_saved_lines: list[str] = []
        self._stopping = False
        self._may_have_daemonised = False

    @abstractmethod
    def _start_shim(self) -> ShimLink:
        """A shim that waits to launch the service. Give the link `self._on_break`."""

    @abstractmethod
    def _remove_shim(self) -> None:
        """Closes the link, and returns once nothing is left. `_start_shim` may have failed."""

    @abstractmethod
    def _view(self, link: ShimLink) -> tuple[Places, Territory]:
        """The service's folders, as it sees them."""

    @abstractmethod
    def _identity(self, link: ShimLink) -> Identity | None: ...

    @abstractmethod
    def _explain(self, failure: ShimFailure) -> LaunchError: ...

    def start(self) -> None:
        self.link = link = self._start_shim()
        link.exited.add_done_callback(self._exited)
        link.listen()
        taps = self._engage(link, running=False)
        watched = frozenset().union(*(tap.conditions for tap in taps))
        if self.service.seccomp:
            self._seccomp_filter = build_filter(self._filtered, watched)
        pipes = [output.open_pipe() for output in self._outputs.values()]
        try:
            link.launch(self._seccomp_filter, self._identity(link), pipes)
        finally:
            for pipe in pipes:
                os.close(pipe)
        link.child_pid.result()

    def crash(self, lose_unsynced: bool) -> None:
        assert self.link and self._controls
        durability = self._controls.durability
        if lose_unsynced and not durability:
            raise FilterTooNarrow(self.service.name, frozenset([DURABILITY]))
        self.settle()
        if self.watch:
            self.watch.end_test()
        self._kill(self.link)
        fields = {"lose_unsynced": str(lose_unsynced).lower()}
        if lose_unsynced and durability:
            fields["files_changed"] = str(durability.cut_power())
        self.emit("service_killed", fields, after=(TEST_DRIVER,))

    def holds_data(self) -> bool:
        """Whether a power cut has any file to work on."""
        durability = self._controls and self._controls.durability
        return bool(durability and durability.holds_files())

    def relaunch(self) -> None:
        """On the same data, behind the same shim, and under the rules that are armed."""
        link = self.link
        assert link
        self._await_imminent_exit(link)
        if not link.exited.done():
            raise SpecError(
                f'service "{self.service.name}" is still running', "Call crash() first."
            )
        self._kill(link)
        if self.watch:
            self.watch.begin_restart()
        link.expect_relaunch()
        self.crashed, self._stopping, self._may_have_daemonised = Future(), False, False
        link.exited.add_done_callback(self._exited)
        self.emit("service_restarted", {}, after=(TEST_DRIVER,))
        link.launch(self._seccomp_filter, self._identity(link))
        link.child_pid.result()

    def set_paused(self, paused: bool) -> None:
        link = self.link
        assert link
        deadline = time.monotonic() + STOP_GRACE
        link.signal(signal.SIGSTOP if paused else signal.SIGCONT)
        link.sync()
        while (
            paused
            and time.monotonic() < deadline
            and not all(map(link.proc.is_stopped, link.processes()))
        ):
            link.signal(signal.SIGSTOP)
            time.sleep(_POLL)
        self.emit("service_paused" if paused else "service_continued", {}, after=(TEST_DRIVER,))

    def advance_clock(self, nanoseconds: int) -> None:
        assert self._controls and self._controls.clock
        self._controls.clock.advance(nanoseconds)
        self.emit("clock_advanced", {"by": format_duration(nanoseconds)}, after=(TEST_DRIVER,))

    def can_resume(self, surroundings: Surroundings) -> bool:
        link, wanted = self.link, surroundings.filters[self.service.name]
        if not link or link.lost.done() or wanted != self._filtered:
            return False
        self._await_imminent_exit(link)
        return self.service.reuse and not link.exited.done()

    def resume(self) -> None:
        assert self.link
        self._last_saved_lines = []
        self._engage(self.link, running=True)

    def suspend(self) -> None:
        with contextlib.suppress(FaultboxError):
            if self.injector:
                self.injector.withdraw()
        self._close_watch()
        for output in self._outputs.values():
            output.drain()

    def settle(self) -> None:
        if self.link:
            self._await_imminent_exit(self.link)
        super().settle()
        for output in self._outputs.values():
            output.drain()

    def stop(self) -> None:
        self._stopping = True
        if self.link:
            self.link.signal(signal.SIGTERM)
            gone: list[Future[Any]] = [self.link.exited, self.link.lost]
            if self.link.child_pid.done():
                concurrent.futures.wait(gone, STOP_GRACE, "FIRST_COMPLETED")
        with contextlib.ExitStack() as steps:
            for output in self._outputs.values():
                steps.callback(output.close)
            steps.callback(self._close_watch)
            if self._controls:
                steps.callback(self._controls.close)
            if self._proxying:
                steps.callback(self._proxying.close)
            self._remove_shim()

    def bypass(self, interface: Interface, reconnect: bool) -> str:
        if self.service.seccomp or given_to(self.service, interface):
            return ""
        return (
            f'"{self.service.name}" has seccomp=False, so its traffic to {interface} is not '
            "proxied: give it the interface's .proxy_addr, or name the caller with source="
        )

    def last_lines(self) -> list[str]:
        lines = [line for output in self._outputs.values() for line in output.last_lines(5)]
        return lines or self._last_saved_lines

    def save_logs(self) -> list[ServiceLog]:
        name, self._last_saved_lines = self.service.name, self.last_lines()
        logs = [ServiceLog(name, s, self.surroundings.folder / f"{name}.{s}") for s in _STREAMS]
        for log in logs:
            self._outputs[log.stream].move_to(log.path)
        return logs

    def _on_break(self, error: FaultboxError) -> None:
        self.surroundings.on_error(error)

    def _engage(self, link: ShimLink, running: bool) -> list[Tap]:
        """Gives the service this test's rule engine and leak watch."""
        service, around = self.service, self.surroundings
        proc, shim_pid, _ = link.hello.result()
        places, territory = self._view(link)
        engine = RuleEngine(
            service.name,
            around.choices,
            places,
            around.addresses,
            lambda path: real_path(territory.root, path),
        )
        link.decider = injector = Injector(
            engine, link, self._filtered, around.events, self._on_break
        )
        self.injector = injector if service.seccomp else None
        self.emit("service_started", places.fields, after=service.depends_on)
        if around.watching:
            witness = around.witness_for(service, places, territory)
            self.watch = around.watching.launched(proc, shim_pid, witness, service.seccomp, running)
        if not self._controls:
            self._controls = Controls(
                service, link, around, (territory.root, places.data), self._on_break
            )
        taps: list[Tap] = [*self._controls.taps(around), *([self.watch] if self.watch else [])]
        if len(around.suite.services) > 1:
            taps.append(Connections(service.name, proc, around.addresses, around.events))
        if around.gate and service.seccomp:
            taps.append(FileGate(service.name, around.gate, places, territory.folders))
        earlier, self._proxying = self._proxying, None
        redirector = None
        if around.switchboard and service.seccomp:
            self._proxying = redirector = Redirector(service.name, link, link.new_socket, around)
        injector.serve(taps, redirector)
        if earlier:
            earlier.close()
        if around.switchboard and not service.seccomp:
            self._proxying = addresses = ProxyAddresses(service, link, around)
            addresses.open()
        return [*taps, redirector] if redirector else taps

    def _kill(self, link: ShimLink) -> None:
        """Returns once nothing of the tree is left, and all that it said has been heard."""
        self._stopping = True
        while not link.exited.done() or link.processes():
            link.signal(signal.SIGKILL)
            link.sync()
            time.sleep(_POLL)
        link.sync()
        for output in self._outputs.values():
            output.drain()

    def _exited(self, status: Future[int]) -> None:
        assert self.link
        if self._stopping:
            return
        if failure := self.link.failure:
            self.crashed.set_exception(self._explain(failure))
            return
        for output in self._outputs.values():
            output.drain()
        exit = Exit(status.result())
        self.emit("service_exited", exit.fields)
        self.crashed.set_result(exit)

    def _await_imminent_exit(self, link: ShimLink) -> None:
        """A client sees a dying service's connections close before the shim sees it exit."""
        is_known = self._stopping or self.crashed.done() or self._may_have_daemonised
        if is_known or not link.child_pid.done():
            return
        if link.proc.is_exiting(link.child_pid.result()):
            self._may_have_daemonised = not concurrent.futures.wait([self.crashed], 0.5).done

    def _line_observer(self, stream: Stream) -> Callable[[str], None] | None:
        decoders = [line_decoder(each) for each in self.service.observe if each.stream == stream]

        def observe(line: str) -> None:
            for decode in decoders:
                self.surroundings.events.emit(stream, self.service.name, decode(line))

        return observe if decoders else None
