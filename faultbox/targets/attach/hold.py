"""Everything that Faultbox holds of a running process. All of it vanishes with our own."""

import contextlib
import errno
import os
import socket
import struct
from collections.abc import Callable

from faultbox.linux.network_namespace import NetworkNamespace
from faultbox.linux.process_tree import ProcessTree
from faultbox.linux.procfs import GONE, ProcFS
from faultbox.model.errors import FaultboxError
from faultbox.model.places import Places
from faultbox.targets.attach.carrier import AttachedCarrier
from faultbox.targets.attach.finder import AttachError, how_to_inspect

_CREDENTIALS = struct.Struct("=iII")


class Hold:
    def __init__(
        self, name: str, proc: ProcFS, pid: int, on_error: Callable[[FaultboxError], None]
    ) -> None:
        self._name = name
        self._proc = proc
        with contextlib.ExitStack() as held:
            try:
                os.close(proc.open(f"{pid}/mem"))
                self.process = held.enter_context(contextlib.closing(ProcessTree(proc, pid)))
                self.places = Places("", "", proc.link(f"{pid}/cwd"), "/tmp")
                self.network = held.enter_context(contextlib.closing(self._enter_network(pid)))
                held.enter_context(self._lock(pid))
                shim, channel = self._find_shim(pid)
                # A shim's filter covers all that it started, whichever process was named.
                self.tree = held.enter_context(contextlib.closing(ProcessTree(proc, shim or pid)))
            except PermissionError:
                raise AttachError(f'"{name}" may not be inspected', how_to_inspect()) from None
            except GONE:
                raise AttachError(f'"{name}" ended while Faultbox was attaching') from None
            self.carrier = AttachedCarrier(name, self.tree, self.process, on_error)
            held.callback(self.carrier.close)
            if channel:
                self.carrier.join_shim(channel)
            self._held = held.pop_all()

    def describe(self) -> str:
        how = "seccomp-notify, through its shim" if self.carrier.is_wrapped else "ptrace"
        return f'"{self._name}" is process {self.process.root}, faulted with {how}'

    def close(self) -> None:
        self._held.close()

    def _enter_network(self, pid: int) -> NetworkNamespace:
        try:
            return NetworkNamespace(self._proc, pid)
        except PermissionError:
            raise AttachError(
                f'the network namespace of "{self._name}" cannot be entered',
                "Give Faultbox CAP_SYS_ADMIN (in Docker: --cap-add SYS_ADMIN), or share the "
                "target's network (--network container:NAME).",
            ) from None

    def _socket_name(self, purpose: str, pid: int) -> str:
        """An abstract name, which is the same from every PID namespace and needs no file."""
        proc = self._proc
        return f"\0faultbox-{purpose}/{proc.namespace(pid, 'pid')}/{proc.inner_id(pid)}"

    def _lock(self, pid: int) -> socket.socket:
        lock = self.network.new_socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            lock.bind(self._socket_name("lock", pid))
        except OSError as error:
            lock.close()
            if error.errno != errno.EADDRINUSE:
                raise
            raise AttachedCarrier.busy(self._name) from None
        return lock

    def _find_shim(self, pid: int) -> tuple[int, socket.socket] | tuple[None, None]:
        for candidate in (pid, *self._proc.ancestors(pid)):
            channel = self.network.new_socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            with contextlib.suppress(OSError):
                channel.setblocking(False)
                channel.connect(self._socket_name("shim", candidate))
                channel.setblocking(True)
                peer = channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                # Anyone can take such a name.
                if _CREDENTIALS.unpack(peer)[0] == candidate:
                    return candidate, channel
            channel.close()
        return None, None
