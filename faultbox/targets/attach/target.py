"""A service that is already running. Faultbox never starts it, stops it or writes a file in it."""

import contextlib
import time
from functools import partial

from faultbox.faults.engine import RuleEngine
from faultbox.linux.files import real_path
from faultbox.linux.network_namespace import addresses_of
from faultbox.linux.procfs import ProcFS
from faultbox.linux.socket_table import listeners_of
from faultbox.model.addresses import LOCAL_HOSTS, Transport, transport_of
from faultbox.model.observations import Territory
from faultbox.model.services import Interface, Service
from faultbox.model.sources import Attached
from faultbox.model.syscall_names import SYSCALL_NAMES
from faultbox.protocols.endpoint import Endpoint
from faultbox.targets.attach.bypass import count_direct
from faultbox.targets.attach.finder import Finder, NoMatchError
from faultbox.targets.attach.hold import Hold
from faultbox.targets.attach.watchdog import Watchdog
from faultbox.targets.base import Exit, Surroundings, Target
from faultbox.targets.injector import Injector
from faultbox.targets.redirect import Redirector

_RETRY_PAUSE = 0.1


class AttachedTarget(Target):
    def __init__(self, service: Service, surroundings: Surroundings) -> None:
        super().__init__(service, surroundings)
        self._held = contextlib.ExitStack()
        self._hold: Hold | None = None
        self._bound_hosts: dict[int, str] = {}

    def prepare(self) -> None:
        pass

    def announce(self) -> None:
        for interface in self.service.interfaces:
            self.surroundings.addresses.add(interface, LOCAL_HOSTS)

    def start(self) -> None:
        service, around = self.service, self.surroundings
        proc = self._held.enter_context(contextlib.closing(ProcFS.own()))
        self._hold = hold = Hold(service.name, proc, self._find(proc), around.on_error)
        self._held.callback(hold.close)
        self._held.callback(self._close_watch)
        # First to close, since restoring a vDSO needs the process to be free of our tracer.
        self._held.callback(hold.carrier.close)
        around.resources.notice(hold.describe())
        self._learn_addresses(hold)

        root = proc.path(f"{hold.process.root}/root")
        resolve = partial(real_path, root)
        engine = RuleEngine(service.name, around.choices, hold.places, around.addresses, resolve)
        injector = Injector(engine, hold.carrier, SYSCALL_NAMES, around.events, around.on_error)
        self.injector = hold.carrier.decider = injector
        mechanism = "seccomp" if hold.carrier.is_wrapped else "ptrace"
        self.emit("service_started", hold.places.fields | {"mechanism": mechanism})
        if watching := around.watching:
            folders = [each for each in (hold.places.cwd, "/tmp", *service.volumes) if each != "/"]
            territory = Territory(tuple(map(resolve, folders)), root)
            witness = around.witness_for(service, hold.places, territory)
            self.watch = watch = watching.running(hold.tree, witness)
            is_patched = watch is not None and watch.patch()
            watching.attached[service.name] = watching.attached.get(service.name, True) & is_patched
        # Last, since it may start the tracer, under which no vDSO can be patched.
        injector.serve([], self._redirector(hold))

    def confirm_ready(self) -> None:
        pass

    def settle(self) -> None:
        if self._hold and not self.crashed.done() and self._hold.process.has_ended:
            self.emit("service_exited", {})
            self.crashed.set_result(Exit(None))
        super().settle()

    def bypass(self, interface: Interface, reconnect: bool) -> str:
        assert self._hold
        count = count_direct(self._hold.tree, self.surroundings.addresses, interface, reconnect)
        return (
            f'{count} connection(s) from "{self.service.name}" to {interface} are older than the '
            "attachment and bypass the proxy: add reconnect=True to the fault"
        ) * bool(count)

    def doubt(self) -> str:
        ended = f'the attached service "{self.service.name}" ended or restarted during the test'
        return ended if self.crashed.done() else ""

    def stop(self) -> None:
        self._held.close()

    def endpoint(self, host: str, port: int) -> Endpoint:
        assert self._hold
        host = self._bound_hosts.get(port, host) if host == "localhost" else host
        return Endpoint(host, port, self.service.env, self._hold.network.new_socket)

    def _redirector(self, hold: Hold) -> Redirector | None:
        around = self.surroundings
        if not around.switchboard or len(around.suite.services) == 1:
            return None
        if problem := around.resources.get(Watchdog).problem:
            raise problem
        redirector = Redirector(self.service.name, hold.carrier, hold.network.new_socket, around)
        self._held.callback(redirector.close)
        return redirector

    def _find(self, proc: ProcFS) -> int:
        """Waits a while, since a sidecar is often started together with its target."""
        service, wanted = self.service, self.service.source
        assert isinstance(wanted, Attached)
        named = (each for each in service.interfaces if each.port == wanted.port)
        transport: Transport = next(map(transport_of, named), "tcp")
        deadline = time.monotonic() + (0 if wanted.pid else service.healthcheck.timeout)
        while True:
            try:
                return Finder(proc, wanted, transport).find()
            except NoMatchError:
                if time.monotonic() >= deadline:
                    raise
            self.surroundings.pause(_RETRY_PAUSE)

    def _learn_addresses(self, hold: Hold) -> None:
        proc, pid = hold.tree.proc, hold.process.root
        for interface in self.service.interfaces:
            self.surroundings.addresses.add(interface, addresses_of(proc, pid))
            found = listeners_of(proc, pid, transport_of(interface))
            hosts = [each.local.host for each in found if each.local.port == interface.port]
            self.surroundings.addresses.add(interface, hosts)
            if hosts and set(hosts).isdisjoint(LOCAL_HOSTS):
                self._bound_hosts[interface.port] = hosts[0]
