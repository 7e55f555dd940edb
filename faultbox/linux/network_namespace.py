"""Another process's network namespace."""

import contextlib
import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor

from faultbox.linux import libc
from faultbox.linux.procfs import ProcFS
from faultbox.linux.sockets import host_text

_CLONE_NEWNET = 0x40000000
_LOCAL_ROUTE = re.compile(r"([\d.]+)\n\s+/32 host LOCAL")


class NetworkNamespace:
    """A socket stays in the namespace that made it, so one thread lives there and makes them."""

    def __init__(self, proc: ProcFS, pid: int) -> None:
        """Raises PermissionError without CAP_SYS_ADMIN, unless the namespace is our own."""
        self._inside: ThreadPoolExecutor | None = None
        if proc.namespace(pid, "net") == proc.namespace("thread-self", "net"):
            return
        handle = proc.open(f"{pid}/ns/net")
        self._inside = ThreadPoolExecutor(1, "netns")
        try:
            self._inside.submit(libc.call, "setns", handle, _CLONE_NEWNET).result()
        except OSError:
            self.close()
            raise
        finally:
            os.close(handle)

    def new_socket(self, family: int, type: int) -> socket.socket:
        if self._inside is None:
            return socket.socket(family, type)
        return self._inside.submit(socket.socket, family, type).result()

    def close(self) -> None:
        if self._inside:
            self._inside.shutdown()


def addresses_of(proc: ProcFS, pid: int) -> set[str]:
    """The IP addresses of the interfaces in a process's namespace."""
    found = set(_LOCAL_ROUTE.findall(proc.read(f"{pid}/net/fib_trie").decode()))
    with contextlib.suppress(FileNotFoundError):
        rows = proc.read(f"{pid}/net/if_inet6").decode(errors="replace").splitlines()
        found.update(host_text(bytes.fromhex(row.split()[0])) for row in rows)
    return found
