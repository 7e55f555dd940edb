"""What the containers of one run share: a network, a folder, and the label of both."""

import contextlib
import ipaddress
import itertools
import logging
import os
import shutil
import socket
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from faultbox.linux.shim_link import shim_path
from faultbox.model.errors import FaultboxError, LaunchError
from faultbox.targets.docker import leftovers
from faultbox.targets.docker.accounts import Account, account_in
from faultbox.targets.docker.engine import attempting, client
from faultbox.targets.docker.host import Host
from faultbox.targets.docker.images import Images
from faultbox.targets.docker.rendezvous import SHIM_INSIDE, SOCKET_INSIDE, await_shim, listening

if TYPE_CHECKING:
    from docker.types import Mount

_log = logging.getLogger(__name__)
_PORT_TAKEN = ("port is already allocated", "address already in use")


class DockerRun:
    """Makes nothing until `begin`."""

    def __init__(self, notice: Callable[[str], None]) -> None:
        client()
        self.host = Host.find()
        self.images = Images(notice)
        self._notice = notice
        self._id = os.urandom(6).hex()
        self.network = leftovers.name_of(self._id)
        # The host's address on the network.
        self.gateway = ""
        # Of the containers that are running, by service.
        self.addresses: dict[str, str] = {}
        self._labels = {leftovers.RUN_LABEL: self._id}
        self._exchange = self.host.exchange_folder()
        self._folder = self._exchange / leftovers.name_of(self._id)
        self._numbers = itertools.count(1)
        self._keeper: socket.socket | None = None
        self._accounts: dict[tuple[str, str], Account] = {}

    def begin(self, image: str) -> None:
        """Any image will do for the keeper, since only the shim runs in it."""
        if self.gateway:
            return
        for run in leftovers.dead_runs():
            try:
                leftovers.remove_run(run, self._exchange)
            except FaultboxError as error:
                # Usually another run is removing the same things.
                _log.debug("%s", error)
        self._folder.mkdir(0o700, exist_ok=True)
        if not self._keeper:
            _, self._keeper = self.start_shim(
                "keeper",
                image,
                ["idle"],
                host_options={"network_mode": "none"},
                labels={**self._labels, leftovers.KEEPER_LABEL: ""},
            )
        api = client().api
        with attempting("create a network", "`docker network ls` may show unused ones to remove."):
            made = api.create_network(self.network, "bridge", labels=self._labels)
            ranges = api.inspect_network(made["Id"])["IPAM"]["Config"]
        first = next(each for each in ranges if "." in each["Subnet"])
        self.gateway = first.get("Gateway") or str(ipaddress.ip_network(first["Subnet"])[1])

    def close(self) -> None:
        try:
            if self._folder.exists():
                leftovers.remove_run(self._id, self._exchange)
        except FaultboxError as error:
            self._notice(f"{error.message}. The next run will try again.")
        finally:
            if self._keeper:
                self._keeper.close()

    def new_folder(self) -> Path:
        folder = self._folder / f"data-{next(self._numbers)}"
        folder.mkdir()
        return folder

    def bind(self, path: str | Path, inside: str, read_only: bool = False) -> "Mount":
        from docker.types import Mount

        if not os.path.exists(path):
            raise LaunchError(
                f"cannot mount {path}: it does not exist", "Create it, or correct volumes=."
            )
        if not (source := self.host.path_of(str(path))):
            raise LaunchError(
                f"cannot mount {path}: it exists only inside Faultbox's own container",
                f"Mount it there from the host: -v HOST_PATH:{path}",
            )
        return Mount(inside, source, "bind", read_only)

    def account(self, image: str, user: str) -> Account:
        """From a container that never starts: HOME has to be known before the real one is made."""
        if (image, user) not in self._accounts:
            with attempting("read the image's users"):
                made = client().api.create_container(image, ["idle"], labels=self._labels)
            try:
                self._accounts[image, user] = account_in(made["Id"], user)
            finally:
                leftovers.remove_container(made["Id"])
        return self._accounts[image, user]

    def start_shim(
        self,
        name: str,
        image: str,
        command: Sequence[str],
        *,
        host_options: dict[str, Any],
        mounts: Sequence["Mount"] = (),
        **options: Any,
    ) -> tuple[str, socket.socket]:
        """A new container's id, and the channel to its shim, which waits to launch `command`."""
        api, number = client().api, next(self._numbers)
        what = f'the container "{name}"'
        path = self._folder / f"socket-{number}"
        with listening(path) as listener, contextlib.ExitStack() as on_failure:
            own = [self.bind(self._shim(), SHIM_INSIDE, True), self.bind(path, SOCKET_INSIDE)]
            with attempting(f"create {what}"):
                container = api.create_container(
                    image,
                    name=f"{self.network}-{number}-{name}",
                    entrypoint=[SHIM_INSIDE, "--connect", SOCKET_INSIDE, "--", *command],
                    # The image's own check would run outside the filter, and count as traffic.
                    healthcheck={"test": ["NONE"]},
                    use_config_proxy=False,
                    host_config=api.create_host_config(
                        mounts=[*own, *mounts],
                        init=False,
                        log_config={"type": "json-file"},  # type: ignore[arg-type]
                        **host_options,
                    ),
                    **{"labels": self._labels, "user": "0:0", **options},
                )["Id"]
            on_failure.callback(leftovers.remove_container, container)
            with _explaining_ports(), attempting(f"start {what}"):
                api.start(container)
            channel = await_shim(listener, container, what)
            on_failure.pop_all()
        return container, channel

    def _shim(self) -> Path:
        if not self.host.own_container:
            return shim_path()
        copy = self._folder / "shim"
        return copy if copy.exists() else Path(shutil.copy(shim_path(), copy))


@contextlib.contextmanager
def _explaining_ports() -> Iterator[None]:
    try:
        yield
    except LaunchError as error:
        if any(sign in error.message for sign in _PORT_TAKEN):
            error.suggestion = "Free that port, or publish another with ports={inside: host}."
        raise
