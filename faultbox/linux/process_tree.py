"""A running process with its descendants, possibly in a PID namespace below ours."""

import contextlib
import os
import select

from faultbox.linux.procfs import ProcFS


class ProcessTree:
    """All ids are those of our own /proc, unless they are called inner."""

    def __init__(self, proc: ProcFS, root: int) -> None:
        self.proc = proc
        self.root = root
        # Held so that another process which gets the same id is not taken for this one.
        self._handle = os.pidfd_open(root)
        self._outer_ids: dict[int, int] = {}

    def close(self) -> None:
        os.close(self._handle)

    @property
    def has_ended(self) -> bool:
        watch = select.poll()
        watch.register(self._handle, select.POLLIN)
        if watch.poll(0):
            return True
        return self.proc.is_exiting(self.root) and bool(watch.poll(500))

    def processes(self) -> list[int]:
        if self.has_ended:
            return []
        found = [self.root, *self.proc.descendants(self.root)]
        if os.getpid() not in found:
            return found
        ours = {os.getpid(), *self.proc.descendants(os.getpid())}
        return [pid for pid in found if pid not in ours]

    def outer_id(self, inner: int) -> int:
        """Of a thread. Raises ProcessLookupError unless it belongs to the tree."""
        if inner not in self._outer_ids or not self._still_is(self._outer_ids[inner], inner):
            self._outer_ids = self._map_threads()
        if inner not in self._outer_ids:
            raise ProcessLookupError(inner)
        return self._outer_ids[inner]

    def _still_is(self, outer: int, inner: int) -> bool:
        with contextlib.suppress(OSError):
            return self.proc.inner_id(outer) == inner
        return False

    def _map_threads(self) -> dict[int, int]:
        found = {}
        for pid in reversed(self.processes()):
            with contextlib.suppress(OSError):
                for thread in self.proc.numbered(f"{pid}/task"):
                    with contextlib.suppress(OSError):
                        found[self.proc.inner_id(thread)] = thread
        return found
