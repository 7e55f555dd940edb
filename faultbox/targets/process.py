"""A program that Faultbox starts on this machine."""

import contextlib
import os
import tempfile
from pathlib import Path

from faultbox.linux.files import remove_tree
from faultbox.linux.shim_link import ShimFailure, ShimLink
from faultbox.linux.users import identity_of
from faultbox.linux.wire import Identity
from faultbox.model.addresses import LOCAL_HOSTS
from faultbox.model.errors import LaunchError
from faultbox.model.observations import Territory
from faultbox.model.places import Places, is_inside
from faultbox.model.services import Service
from faultbox.model.sources import Program
from faultbox.targets import environment, ports
from faultbox.targets.base import Surroundings
from faultbox.targets.launcher import LocalShim, explain_failure, find_program
from faultbox.targets.supervised import SupervisedTarget


def program_of(service: Service) -> Path | None:
    """None for a service that is not a program."""
    if not isinstance(service.source, Program):
        return None
    return find_program(service.source.binary, service.env.get("PATH"))


class ProcessTarget(SupervisedTarget):
    def __init__(self, service: Service, surroundings: Surroundings) -> None:
        super().__init__(service, surroundings)
        self._data_dir = str(surroundings.data_of(service))
        self._shim: LocalShim | None = None

    def prepare(self) -> None:
        program = program_of(self.service)
        assert program
        self._program = program
        self._user = identity_of(self.service.user)
        self._own_ports = ports.expected_of(self.service, self.surroundings.suite)
        for interface, listener in ports.listening(self._own_ports):
            ports.refuse_if_in_the_way(interface, listener)

    def announce(self) -> None:
        for interface in self.service.interfaces:
            self.surroundings.addresses.add(interface, LOCAL_HOSTS)

    def confirm_ready(self) -> None:
        assert self.link
        proc, shim_pid, _ = self.link.hello.result()
        found = ports.listening(self._own_ports)
        with contextlib.suppress(PermissionError):
            own = set(proc.socket_inodes(self.link.child_pid.result()))
            if any(listener.inode not in own for _, listener in found):
                own.update(*map(proc.socket_inodes, proc.descendants(shim_pid)))
            for interface, listener in found:
                if listener.inode not in own:
                    ports.refuse_if_in_the_way(interface, listener)
                elif interface in self.service.interfaces:
                    self.surroundings.addresses.add(interface, [listener.local.host])

    def _start_shim(self) -> ShimLink:
        service, around = self.service, self.surroundings
        self._cwd = self._make_folders()
        interfaces = (each for peer in around.suite.services.values() for each in peer.interfaces)
        given = environment.variables(service, interfaces, self._data_dir)
        env = {**os.environ, "PWD": self._cwd} | given
        args = [environment.expand(argument, self._data_dir) for argument in service.args]
        words = ["--isolate", "--", str(self._program), *args]
        self._shim = LocalShim(service.name, words, self._on_break, cwd=self._cwd, env=env)
        return self._shim.link

    def _remove_shim(self) -> None:
        if self._shim:
            self._shim.close()
        remove_tree(self._data_dir)

    def _view(self, link: ShimLink) -> tuple[Places, Territory]:
        spec = os.path.realpath(self.surroundings.suite.path.parent)
        places = Places(self._data_dir, spec, self._cwd, os.path.realpath(tempfile.gettempdir()))
        volumes = (environment.expand(volume, places.data) for volume in self.service.volumes)
        temporary = ("/tmp", self.service.env.get("TMPDIR", places.temporary))
        folders = map(os.path.realpath, (places.data, places.cwd, *temporary, *volumes))
        return places, Territory(tuple(folders))

    def _identity(self, link: ShimLink) -> Identity | None:
        return self._user

    def _explain(self, failure: ShimFailure) -> LaunchError:
        return explain_failure(self._program, failure)

    def _make_folders(self) -> str:
        """Returns the working folder."""
        cwd = os.path.realpath(environment.expand(self.service.cwd, self._data_dir))
        for folder in (self._data_dir, cwd):
            if is_inside(folder, self._data_dir):
                os.makedirs(folder, exist_ok=True)
                os.chmod(folder, 0o700)
                if self._user:
                    os.chown(folder, self._user.uid, self._user.gid)
        if not os.path.isdir(cwd):
            raise LaunchError(f"the working folder {cwd} does not exist", "Correct cwd=.")
        return cwd
