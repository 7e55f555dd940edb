"""A program that Faultbox starts on this machine."""

import concurrent.futures
import contextlib
import os
import signal
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from faultbox.faults.engine import RuleEngine
from faultbox.linux.seccomp import build_filter
from faultbox.linux.users import identity_of
from faultbox.model.addresses import LOCAL_HOSTS
from faultbox.model.errors import LaunchError
from faultbox.model.observations import Territory
from faultbox.model.places import Places, is_inside
from faultbox.model.results import ServiceLog
from faultbox.model.services import Service, Stream
from faultbox.targets import environment, ports
from faultbox.targets.base import Exit, Surroundings, Target
from faultbox.targets.decoders import line_decoder
from faultbox.targets.injector import Injector
from faultbox.targets.launcher import LocalShim, explain_failure, find_program
from faultbox.targets.output import Output
from faultbox.targets.taps import Connections, Tap

STOP_GRACE = 2.0
_STREAMS: tuple[Stream, ...] = ("stdout", "stderr")


def program_of(service: Service) -> Path:
    return find_program(service.source.binary, service.env.get("PATH"))


class ProcessTarget(Target):
    def __init__(self, service: Service, surroundings: Surroundings) -> None:
        super().__init__(service, surroundings)
        self._outputs = {s: Output(surroundings.loop, self._line_observer(s)) for s in _STREAMS}
        self._data_dir = str(surroundings.data / service.name)
        self._shim: LocalShim | None = None
        self._stopping = False
        self._may_have_daemonised = False

    def prepare(self) -> None:
        self._program = program_of(self.service)
        self._identity = identity_of(self.service.user)
        self._own_ports = ports.expected_of(self.service, self.surroundings.suite)
        for interface, listener in ports.listening(self._own_ports):
            ports.refuse_if_in_the_way(interface, listener)
        for interface in self.service.interfaces:
            self.surroundings.addresses.add(interface, LOCAL_HOSTS)

    def start(self) -> None:
        service, around = self.service, self.surroundings
        places = self._make_folders()
        self._shim = self._spawn_shim(places.cwd)
        link = self._shim.link
        filtered = around.filters[service.name]
        engine = RuleEngine(service.name, around.choices, places, around.addresses)
        injector = Injector(engine, link, filtered, around.events, around.on_error)
        self.injector = injector if service.seccomp else None
        self.emit("service_started", places.fields, after=service.depends_on)
        link.exited.add_done_callback(self._exited)
        link.listen(injector)
        proc, shim_pid = link.hello.result()
        if around.watching:
            witness = around.witness_for(service, places, self._territory(places))
            self.watch = around.watching.launched(proc, shim_pid, witness, service.seccomp)
        taps: list[Tap] = [self.watch] if self.watch else []
        if len(around.suite.services) > 1:
            taps.append(Connections(service.name, proc, around.addresses, around.events))
        injector.serve(taps)
        watched = frozenset().union(*(tap.conditions for tap in taps))
        link.launch(build_filter(filtered, watched) if service.seccomp else b"", self._identity)
        link.child_pid.result()

    def confirm_ready(self) -> None:
        assert self._shim
        link = self._shim.link
        proc, shim_pid = link.hello.result()
        found = ports.listening(self._own_ports)
        with contextlib.suppress(PermissionError):
            own = set(proc.socket_inodes(link.child_pid.result()))
            if any(listener.inode not in own for _, listener in found):
                own.update(*map(proc.socket_inodes, proc.descendants(shim_pid)))
            for interface, listener in found:
                if listener.inode not in own:
                    ports.refuse_if_in_the_way(interface, listener)
                elif interface in self.service.interfaces:
                    self.surroundings.addresses.add(interface, [listener.local.host])

    def settle(self) -> None:
        if not self._shim:
            return
        self._await_imminent_exit(self._shim)
        if self.injector:
            self.injector.settle()
        if self.watch:
            self.watch.settle()
        for output in self._outputs.values():
            output.drain()

    def stop(self) -> None:
        self._stopping = True
        if self._shim:
            link = self._shim.link
            link.signal(signal.SIGTERM)
            gone: list[Future[Any]] = [link.exited, link.lost]
            concurrent.futures.wait(gone, STOP_GRACE, "FIRST_COMPLETED")
            self._shim.close()
        if self.watch:
            self.watch.close()
        for output in self._outputs.values():
            output.close()

    def last_lines(self) -> list[str]:
        return [line for output in self._outputs.values() for line in output.last_lines(5)]

    def save_logs(self) -> list[ServiceLog]:
        name = self.service.name
        logs = [ServiceLog(name, s, self.surroundings.folder / f"{name}.{s}") for s in _STREAMS]
        for log in logs:
            self._outputs[log.stream].save(log.path)
        return logs

    def _make_folders(self) -> Places:
        cwd = os.path.realpath(environment.expand(self.service.cwd, self._data_dir))
        for folder in (self._data_dir, cwd):
            if is_inside(folder, self._data_dir):
                os.makedirs(folder, exist_ok=True)
                os.chmod(folder, 0o700)
                if self._identity:
                    os.chown(folder, self._identity.uid, self._identity.gid)
        if not os.path.isdir(cwd):
            raise LaunchError(f"the working folder {cwd} does not exist", "Correct cwd=.")
        spec = os.path.realpath(self.surroundings.suite.path.parent)
        return Places(self._data_dir, spec, cwd, os.path.realpath(tempfile.gettempdir()))

    def _territory(self, places: Places) -> Territory:
        volumes = (environment.expand(volume, places.data) for volume in self.service.volumes)
        temporary = ("/tmp", self.service.env.get("TMPDIR", places.temporary))
        folders = map(os.path.realpath, (places.data, places.cwd, *temporary, *volumes))
        return Territory(tuple(folders))

    def _spawn_shim(self, cwd: str) -> LocalShim:
        service, around = self.service, self.surroundings
        interfaces = (each for peer in around.suite.services.values() for each in peer.interfaces)
        env = {**os.environ, "PWD": cwd} | environment.variables(
            service, interfaces, self._data_dir
        )
        args = [environment.expand(argument, self._data_dir) for argument in service.args]
        pipes = (self._outputs["stdout"].open_pipe(), self._outputs["stderr"].open_pipe())
        try:
            command = [str(self._program), *args]
            return LocalShim(service.name, command, around.on_error, cwd=cwd, env=env, output=pipes)
        finally:
            for pipe in pipes:
                os.close(pipe)

    def _exited(self, status: Future[int]) -> None:
        assert self._shim
        if self._stopping:
            return
        if failure := self._shim.link.failure:
            self.crashed.set_exception(explain_failure(self._program, failure))
            return
        for output in self._outputs.values():
            output.drain()
        exit = Exit(status.result())
        self.emit("service_exited", exit.fields)
        self.crashed.set_result(exit)

    def _await_imminent_exit(self, shim: LocalShim) -> None:
        """A client sees a dying service's connections close before the shim sees it exit."""
        proc, child_pid = shim.link.proc, shim.link.child_pid.result()
        if not self.crashed.done() and not self._may_have_daemonised and proc.is_exiting(child_pid):
            self._may_have_daemonised = not concurrent.futures.wait([self.crashed], 0.5).done

    def _line_observer(self, stream: Stream) -> Callable[[str], None] | None:
        decoders = [line_decoder(each) for each in self.service.observe if each.stream == stream]

        def observe(line: str) -> None:
            for decode in decoders:
                self.surroundings.events.emit(stream, self.service.name, decode(line))

        return observe if decoders else None
