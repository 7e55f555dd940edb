"""The loaded programs, shared by all the services of a run."""

import contextlib
import itertools
import logging
import os
import select
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from faultbox.linux import capabilities
from faultbox.linux.ebpf import kernel
from faultbox.linux.ebpf.bytecode import Bytecode, UnavailableError, bytecode
from faultbox.linux.ebpf.records import Record

RING_PAGES = 4096
# Records taken off the ring but not yet delivered: at most about 130 MB.
_MOST_WAITING = 50_000
_COUNTERS = range(3)
_log = logging.getLogger(__name__)


class ProcessIdentity(NamedTuple):
    """The inode of a process's own PID namespace, and its id there."""

    namespace: int
    pid: int

    @property
    def key(self) -> int:
        return self.namespace | self.pid << 32


class Totals(NamedTuple):
    lost: int
    # Of the whole machine: the kernel does not say whose calls they were.
    skipped: int
    monotonic_reads: int
    execs: int


class _Subscriber(msgspec.Struct):
    deliver: Callable[[Record], None]
    adopts: bool
    skipped_before: int
    undelivered: int = 0


class Probe:
    def __init__(self, vdso_mark: int) -> None:
        """Raises UnavailableError."""
        if not capabilities.has("CAP_SYS_ADMIN") and not (
            capabilities.has("CAP_BPF") and capabilities.has("CAP_PERFMON")
        ):
            raise UnavailableError("it needs root, or CAP_BPF and CAP_PERFMON")
        self._lock = threading.RLock()
        self._numbers = itertools.count(1)
        self._subscribers: dict[int, _Subscriber] = {}
        # Once a root has ended, its identity can become that of another service's root.
        self._root_owners: dict[ProcessIdentity, int] = {}
        self._waiting: deque[bytes] = deque()
        defines = {"FROM_VDSO": vdso_mark, "RING_PAGES": RING_PAGES}
        try:
            try:
                self._load(bytecode(defines | {"DIRECT_READS": 1}))
            except OSError as error:
                # They need the JIT compiler, for one, which can be turned off.
                _log.debug("loading eBPF again, without direct reads: %s", error)
                self._load(bytecode(defines | {"DIRECT_READS": 0}))
        except OSError as error:
            raise UnavailableError(f"the kernel refused it: {error.strerror}") from error
        self._reader = threading.Thread(target=self._read, name="ebpf", daemon=True)
        self._reader.start()

    def close(self) -> None:
        os.eventfd_write(self._stop, 1)
        self._reader.join()
        self._resources.close()

    def subscribe(self, adopt: bool, deliver: Callable[[Record], None]) -> int:
        """Watches all that its roots fork from now on; with `adopt`, the roots themselves too."""
        with self._lock:
            service = next(self._numbers)
            self._subscribers[service] = _Subscriber(deliver, adopt, self._skipped_runs())
            for counter in _COUNTERS:
                self._maps["counts"].set(service << 2 | counter, 0)
            self.set_phase(service, 0)
            self._update_adopting()
        return service

    def add_root(self, service: int, root: ProcessIdentity) -> None:
        """It stays one until it ends. The caller removes one that has ended already."""
        with self._lock:
            self._root_owners[root] = service
            self._maps["roots"].set(root.key, service | self._subscribers[service].adopts << 32)

    def remove_root(self, service: int, root: ProcessIdentity) -> None:
        with self._lock:
            if self._root_owners.get(root) == service:
                del self._root_owners[root]
                self._maps["roots"].pop(root.key)

    def set_phase(self, service: int, phase: int) -> None:
        self._maps["phases"].set(service, phase)

    def unsubscribe(self, service: int) -> Totals:
        with self._lock:
            for root in list(self._root_owners):
                self.remove_root(service, root)
            self._maps["phases"].pop(service)
            self.drain()
            subscriber = self._subscribers.pop(service)
            self._update_adopting()
        lost, monotonic, execs = (self.take_count(service << 2 | each) for each in _COUNTERS)
        skipped = self._skipped_runs() - subscriber.skipped_before
        return Totals(lost + subscriber.undelivered, skipped, monotonic, execs)

    def take_count(self, key: int) -> int:
        """How many calls a record stands for."""
        return self._maps["counts"].pop(key)

    def drain(self) -> None:
        with self._lock:
            self._waiting.extend(self._ring.take())
            for _ in range(len(self._waiting)):
                # Judging is slower than a burst of calls, so the ring is emptied all along.
                if len(self._waiting) < _MOST_WAITING:
                    self._waiting.extend(self._ring.take())
                record = Record.parse(self._waiting.popleft())
                if subscriber := self._subscribers.get(record.service):
                    try:
                        subscriber.deliver(record)
                    except Exception:
                        # Whatever went wrong, the test must learn that it missed something.
                        subscriber.undelivered += 1

    def _load(self, code: Bytecode) -> None:
        with contextlib.ExitStack() as resources:

            def owned(descriptor: int) -> int:
                resources.callback(os.close, descriptor)
                return descriptor

            self._maps = {}
            for name, shape in code.maps.items():
                self._maps[name] = kernel.Map(shape)
                owned(self._maps[name].descriptor)
            self._programs = []
            for tracepoint, instructions in code.programs.items():
                self._programs.append(owned(kernel.load_program(instructions, self._maps)))
                owned(kernel.attach(tracepoint, self._programs[-1]))
            ring = kernel.Ring(self._maps["records"])
            self._ring = resources.enter_context(contextlib.closing(ring))
            self._stop = owned(os.eventfd(0))
            self._resources = resources.pop_all()

    def _skipped_runs(self) -> int:
        return sum(map(kernel.skipped_runs, self._programs))

    def _update_adopting(self) -> None:
        self._maps["adopting"].set(0, sum(each.adopts for each in self._subscribers.values()))

    def _read(self) -> None:
        sources = select.poll()
        sources.register(self._stop, select.POLLIN)
        sources.register(self._maps["records"].descriptor, select.POLLIN)
        while self._stop not in dict(sources.poll(0 if self._waiting else None)):
            self.drain()
