"""Makes sure that a declared port is answered by the service that declared it."""

import contextlib
from collections.abc import Sequence

from faultbox.linux import sockets
from faultbox.linux.procfs import ProcFS
from faultbox.linux.sockets import Listener
from faultbox.model.addresses import LOCAL_HOSTS, transport_of
from faultbox.model.errors import LaunchError
from faultbox.model.services import Interface


def listening(interfaces: Sequence[Interface]) -> list[tuple[Interface, Listener]]:
    by_port = {(transport_of(interface), interface.port): interface for interface in interfaces}
    with contextlib.closing(ProcFS.own()) as proc:
        return [
            (by_port[transport, listener.address.port], listener)
            for transport in {transport for transport, _ in by_port}
            for listener in sockets.listeners(proc, "thread-self", transport)
            if (transport, listener.address.port) in by_port
        ]


def refuse_if_in_the_way(interface: Interface, listener: Listener) -> None:
    """For a listener that is not the service's own."""
    if listener.address.host in LOCAL_HOSTS:
        raise LaunchError(
            f"port {interface.port} of {interface} is held by {_holder(listener)}",
            "Stop that process, or give the interface another port.",
        )


def _holder(listener: Listener) -> str:
    with contextlib.closing(ProcFS.own()) as proc:
        for pid in proc.numbered():
            with contextlib.suppress(PermissionError):
                if listener.inode in proc.socket_inodes(pid):
                    return f"process {pid} ({proc.command_line(pid)[:60]})"
    return "another process"
