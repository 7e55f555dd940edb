"""The socket at which a container's shim calls Faultbox."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from faultbox.model.errors import LaunchError
from faultbox.targets.docker.engine import attempting, client

SHIM_INSIDE = "/.faultbox/shim"
SOCKET_INSIDE = "/.faultbox/socket"
_PATIENCE = 30.0
_SAME_KERNEL = (
    "The engine must run on this machine's kernel, and the image be for its architecture. "
    "With Docker Desktop or a remote engine, run Faultbox from its image."
)


@contextlib.contextmanager
def listening(path: Path) -> Iterator[socket.socket]:
    """Left before the service starts, so that not even its root can connect."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        # A socket's path may have only 108 bytes, however deep its folder is.
        folder = os.open(path.parent, os.O_PATH)
        try:
            listener.bind(f"/proc/self/fd/{folder}/{path.name}")
        finally:
            os.close(folder)
        try:
            path.chmod(0o600)
            listener.listen(1)
            yield listener
        finally:
            path.unlink()


def await_shim(listener: socket.socket, container: str, what: str) -> socket.socket:
    listener.settimeout(0.1)
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with contextlib.suppress(TimeoutError):
            return listener.accept()[0]
        with attempting(f"start {what}"):
            state = client().api.inspect_container(container)["State"]
            if not state["Running"]:
                said = client().api.logs(container, tail=5).decode(errors="replace").strip()
                raise LaunchError(
                    f"{what} exited with status {state['ExitCode']} before its shim connected"
                    + (f": {said}" if said else ""),
                    _SAME_KERNEL,
                )
    raise LaunchError(f"the shim in {what} did not connect within {_PATIENCE:g} s", _SAME_KERNEL)
