"""A container that Faultbox starts, with the shim as its first process."""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from faultbox.linux.files import real_path
from faultbox.linux.shim_link import ShimFailure, ShimLink
from faultbox.linux.wire import Identity
from faultbox.model.addresses import LOCAL_HOSTS
from faultbox.model.errors import LaunchError
from faultbox.model.observations import Territory
from faultbox.model.places import Places, is_inside
from faultbox.model.services import Service
from faultbox.model.sources import Container
from faultbox.protocols.endpoint import Endpoint
from faultbox.targets import environment
from faultbox.targets.base import Surroundings
from faultbox.targets.docker.engine import attempting, client
from faultbox.targets.docker.leftovers import remove_container
from faultbox.targets.docker.reach import LOCAL_NAMES, Reach
from faultbox.targets.docker.run import DockerRun
from faultbox.targets.launcher import explain_failure
from faultbox.targets.supervised import SupervisedTarget

if TYPE_CHECKING:
    from docker.types import Mount

DATA_DIR = "/faultbox-data"


@dataclass(frozen=True)
class _OpenRun:
    """All are equal, so the run's resources open only the first."""

    notice: Callable[[str], None] = field(compare=False)

    def __call__(self) -> contextlib.closing[DockerRun]:
        return contextlib.closing(DockerRun(self.notice))


class ContainerTarget(SupervisedTarget):
    def __init__(self, service: Service, surroundings: Surroundings) -> None:
        super().__init__(service, surroundings)
        assert isinstance(service.source, Container)
        self._source = service.source
        self._container = ""
        # On the run's network.
        self._address = ""
        self._data_folder: Path | None = None

    def prepare(self) -> None:
        service, resources = self.service, self.surroundings.resources
        self._run = run = resources.get(_OpenRun(resources.notice))
        self._mounts = [self._mount(*pair) for pair in self._source.mounts.items()]
        image = run.images.of(self._source)
        self._image, self._config = image["Id"], image.get("Config") or {}
        args = [environment.expand(argument, DATA_DIR) for argument in service.args]
        entrypoint = [word for word in self._config.get("Entrypoint") or () if word]
        self._command = [*entrypoint, *(args or self._config.get("Cmd") or ())]
        if not self._command:
            raise LaunchError(f'the image of "{service.name}" has no command', "Give it args=.")
        cwd = environment.expand(service.cwd, DATA_DIR)
        self._cwd = os.path.normpath(os.path.join("/", self._config.get("WorkingDir") or "", cwd))
        # First, since a container that a killed run left may still hold a port.
        run.begin(self._image)
        self._reach = Reach(service, self.surroundings.suite, run.host)
        self._reach.check()
        user = service.user or self._config.get("User")
        self._account = run.account(self._image, user) if user else None

    def announce(self) -> None:
        addresses = self.surroundings.addresses
        for interface in self._reach.on_host:
            addresses.add(interface, [self._run.gateway])
        for interface in self.service.interfaces:
            addresses.add(interface, LOCAL_HOSTS, interface.outer_port)
            if self._address:
                addresses.add(interface, [self._address])

    def confirm_ready(self) -> None:
        """Nothing else can answer at the container's own address."""

    def endpoint(self, host: str, port: int) -> Endpoint:
        assert self.link
        if host in (*LOCAL_NAMES, self.service.name):
            # Not the published port: Docker's proxy accepts connections for a deaf service too.
            host, port = self._address, self._reach.inside_port(port)
        return Endpoint(host, port, self._image_variables() | self._env, self.link.new_socket)

    def _start_shim(self) -> ShimLink:
        name, run, api = self.service.name, self._run, client().api
        self._env = environment.variables(self.service, self._reach.seen_from_inside, DATA_DIR)
        if self._account and not self._image_variables().get("HOME"):
            self._env.setdefault("HOME", self._account.home)
        bindings = self._reach.port_bindings
        self._container, channel = run.start_shim(
            name,
            self._image,
            self._command,
            mounts=[run.bind(self._make_data_folder(), DATA_DIR), *self._mounts],
            host_options={
                "cap_add": ["SYS_PTRACE"],
                "network_mode": run.network,
                "port_bindings": bindings,
                "extra_hosts": self._known_hosts(),
            },
            networking_config={"EndpointsConfig": {run.network: {"Aliases": [name]}}},
            ports=[tuple(port.split("/")) for port in bindings],
            hostname=name[:63],
            environment=self._env,
            working_dir=self._cwd,
            # Without an account to change to, Docker sets up root's groups and HOME.
            user="0:0" if self._account else "",
        )
        self.link = ShimLink(channel, name, self._on_break)
        with attempting(f'find the address of "{name}"'):
            networks = api.inspect_container(self._container)["NetworkSettings"]["Networks"]
        self._address = run.addresses[name] = networks[run.network]["IPAddress"]
        self.announce()
        return self.link

    def _remove_shim(self) -> None:
        if self.link:
            self.link.close()
        if self._container:
            self._run.addresses.pop(self.service.name, None)
            remove_container(self._container)
        if self._data_folder:
            shutil.rmtree(self._data_folder, ignore_errors=True)

    def _view(self, link: ShimLink) -> tuple[Places, Territory]:
        root = link.proc.path("1/root")
        try:
            os.stat(root)
        except PermissionError:
            raise LaunchError(
                f'Faultbox may not look into the container of "{self.service.name}"',
                "Run it as root. In a container it needs --privileged or --cap-add SYS_PTRACE.",
            ) from None
        places = Places(DATA_DIR, "", real_path(root, self._cwd), real_path(root, "/tmp"))
        own = [DATA_DIR, places.cwd, places.temporary, self._env.get("TMPDIR", "/tmp")]
        own += [*(mount["Target"] for mount in self._mounts), *(self._config.get("Volumes") or ())]
        folders = (real_path(root, folder) for folder in own)
        return places, Territory(tuple(folder for folder in folders if folder != "/"), root)

    def _identity(self, link: ShimLink) -> Identity | None:
        return self._account.identity if self._account else None

    def _explain(self, failure: ShimFailure) -> LaunchError:
        program = self._command[0]
        if failure.errno != errno.ENOENT:
            return explain_failure(Path(program), failure)
        return LaunchError(
            f'the image of "{self.service.name}" lacks "{program}", or the interpreter of that',
            "Correct args= or the image's ENTRYPOINT. A script's #! line must not end in CRLF.",
        )

    def _known_hosts(self) -> dict[str, str]:
        """For /etc/hosts, since glibc reads the wall clock whenever it asks a DNS server."""
        hosts = {each.service: self._run.gateway for each in self._reach.on_host}
        hosts |= dict.fromkeys(self._reach.on_loopback, "127.0.0.1")
        # A reused container outlives the others' addresses.
        return hosts if self.service.reuse else hosts | self._run.addresses

    def _image_variables(self) -> dict[str, str]:
        return dict(each.partition("=")[::2] for each in self._config.get("Env") or ())

    def _mount(self, source: str, target: str) -> "Mount":
        from docker.types import Mount

        inside, read_only = target.removesuffix(":ro").removesuffix(":rw"), target.endswith(":ro")
        if os.path.isabs(source):
            return self._run.bind(source, inside, read_only)
        return Mount(inside, source, "volume", read_only)

    def _make_data_folder(self) -> Path:
        """Open to every user inside. On the host, the run's folder keeps others out."""
        self._data_folder = folder = self._run.new_folder()
        folder.chmod(0o777)
        if is_inside(self._cwd, DATA_DIR):
            for name in Path(self._cwd).relative_to(DATA_DIR).parts:
                folder /= name
                folder.mkdir()
                folder.chmod(0o777)
        return self._data_folder
