"""Observations from the eBPF programs."""

import contextlib
import os
from collections.abc import Callable, Iterable

from faultbox.linux import sockets, syscalls
from faultbox.linux.carrier import Question
from faultbox.linux.ebpf.probe import Probe, ProcessIdentity
from faultbox.linux.ebpf.records import Kind, Record
from faultbox.linux.procfs import GONE, ProcFS
from faultbox.linux.symbols import AddressSpace
from faultbox.linux.watch import stacks
from faultbox.linux.watch.feed import Feed
from faultbox.model.observations import (
    Activity,
    ClockRead,
    EntropyDraw,
    FileChange,
    Observation,
    Phase,
    Traffic,
    Witness,
)

_ADDRESS_BYTES = 24
_DEVICES = {1 << 20 | 8: "/dev/random", 1 << 20 | 9: "/dev/urandom"}


class EbpfFeed(Feed):
    def __init__(
        self,
        proc: ProcFS,
        witness: Witness,
        probe: Probe,
        roots: Callable[[], Iterable[int]],
        adopt: bool,
        outer_id: Callable[[int], int] = int,
    ) -> None:
        """`outer_id` turns a thread's id in its own namespace into that in `proc`."""
        super().__init__(proc, witness)
        self._probe = probe
        self._folded: dict[int, Observation] = {}
        self._last_space: AddressSpace | None = None
        self._outer_id = outer_id
        # Once closed: how many programs the service started.
        self.execs = 0
        self._number = probe.subscribe(adopt, self._deliver)
        try:
            # Again, for what a running service forked before its parent became a root.
            for _ in range(3 if adopt else 1):
                for pid in roots():
                    self._add_root(pid)
        except OSError:
            probe.unsubscribe(self._number)
            raise

    def enter(self, phase: Phase) -> None:
        super().enter(phase)
        self._probe.set_phase(self._number, phase)

    def before(self, question: Question) -> None:
        pass

    def settle(self) -> None:
        self._probe.drain()

    def close(self) -> None:
        lost, skipped, monotonic_reads, self.execs = self._probe.unsubscribe(self._number)
        self.witness.saw_monotonic_reads(monotonic_reads)
        for key, observation in self._folded.items():
            if (repeats := self._probe.take_count(key) - 1) > 0:
                self.witness.saw(observation, repeats)
        if lost:
            self.witness.missed(
                "eBPF lost events, which came faster than they were read or in too long a sendmmsg"
            )
        if skipped:
            self.witness.missed(
                "the kernel preempted the eBPF programs and skipped some calls, perhaps of this "
                "service: set FAULTBOX_WATCH=seccomp"
            )

    def _add_root(self, pid: int) -> None:
        with contextlib.suppress(*GONE):
            root = ProcessIdentity(self.proc.namespace(pid, "pid"), self.proc.inner_id(pid))
            self._probe.add_root(self._number, root)
            if self.proc.has_ended(pid):
                self._probe.remove_root(self._number, root)

    def _deliver(self, record: Record) -> None:
        phase, (instruction, *stack) = Phase(record.phase), record.site
        wanted = instruction and (phase is Phase.TESTING or record.kind == Kind.CONNECTION)
        space = self._address_space(record) if wanted else None
        if not (activity := self._activity(record, space)):
            return
        scanned, chained = stack[: stacks.SCANNED], stack[stacks.SCANNED :]
        frames = stacks.name_frames(space, instruction, scanned, chained) if space else ()
        syscall = syscalls.names()[record.nr]
        observation = Observation(activity, syscall, record.thread, phase, frames)
        if record.key:
            self._folded[record.key] = observation
        self.witness.saw(observation)

    def _address_space(self, record: Record) -> AddressSpace | None:
        """A process that has just been killed most likely shared its code with the last one."""
        for pid in (record.process, record.thread):
            with contextlib.suppress(OSError):
                self._last_space = AddressSpace(self.proc, self._outer_id(pid))
                break
        return self._last_space

    def _activity(self, record: Record, space: AddressSpace | None) -> Activity | None:
        first, second, _, last = record.values
        match record.kind:
            case Kind.CLOCK:
                return ClockRead(through_vdso=bool(first))
            case Kind.ENTROPY:
                by_allocator = bool(second) and stacks.is_allocator_key(space, record.site[0], last)
                return EntropyDraw(_DEVICES.get(first, ""), by_allocator)
            case Kind.FILE_CHANGE:
                if (path := record.path) is not None:
                    return FileChange(os.fsdecode(path))
                self.witness.missed("a file's path was too deep to follow")
                return None
            case Kind.DATAGRAM:
                named, payload = record.rest[:_ADDRESS_BYTES], record.rest[_ADDRESS_BYTES:]
                peer = sockets.parse_sockaddr("udp", record.raw_values)
                destination = sockets.parse_sockaddr("udp", named) or peer
                return Traffic(destination, last, payload) if destination else None
        destination = sockets.parse_sockaddr("tcp", record.raw_values)
        return Traffic(destination) if destination else None
