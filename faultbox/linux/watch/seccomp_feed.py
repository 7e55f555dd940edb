"""The same observations without eBPF: the shim brings each call here before it happens."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator

from faultbox.linux import sockets
from faultbox.linux.carrier import Question
from faultbox.linux.seccomp import Condition
from faultbox.linux.socket_table import sockets_of
from faultbox.linux.symbols import AddressSpace
from faultbox.linux.transfers import SENDS, WRITES, Transfer
from faultbox.linux.watch import stacks, vdso
from faultbox.linux.watch.feed import DNS_PAYLOAD_BYTES, ENTROPY_DEVICES, Feed, ask_about
from faultbox.model.families import FAMILIES
from faultbox.model.observations import (
    Activity,
    ClockRead,
    EntropyDraw,
    FileChange,
    Frame,
    Observation,
    Phase,
    Traffic,
)

_CLOCKS = ("clock_gettime", "gettimeofday", "time")
# Which argument holds the flags.
_OPENS = {"open": 1, "openat": 2}
_TO_CHANGE = (os.O_WRONLY, os.O_RDWR, os.O_CREAT, os.O_TRUNC)
_CREATIONS = ("mkdir", "mkdirat", "mknod", "mknodat", "link", "linkat", "symlink", "symlinkat")
_REMOVALS = ("rmdir", *FAMILIES["unlink"], *FAMILIES["rename"])
_FILE_CALLS = ("creat", "openat2", "truncate", *_CREATIONS, *_REMOVALS)
_ALWAYS = (*_CLOCKS, "getrandom", "connect", *_FILE_CALLS)


class SeccompFeed(Feed):
    conditions = frozenset(
        (
            *map(Condition, (*_ALWAYS, *SENDS, *FAMILIES["read"])),
            *(Condition(name, at, bit, bit) for name, at in _OPENS.items() for bit in _TO_CHANGE),
        )
    )
    entries = (
        *map(ask_about, (*_ALWAYS, *_OPENS)),
        *(ask_about(name, device) for name in FAMILIES["read"] for device in ENTROPY_DEVICES),
        *(ask_about(name, b"socket:*", only_udp=True) for name in WRITES),
        # With MSG_FASTOPEN, these open TCP connections.
        *(ask_about(name, b"socket:*") for name in FAMILIES["sendto"]),
    )
    _space: tuple[int, AddressSpace] | None = None

    def before(self, question: Question) -> None:
        call = question.call
        try:
            if question.unreadable:
                raise PermissionError
            for activity in self._activities(question):
                frames = self._frames(question, activity)
                self.witness.saw(
                    Observation(activity, call.syscall, call.thread, self.phase, frames)
                )
        except PermissionError:
            self.witness.missed("a process could not be inspected without CAP_SYS_PTRACE")
        except OSError:
            pass  # The caller died, or named a descriptor that it does not have.

    def settle(self) -> None:
        # A process may have mapped other code by its next call.
        self._space = None

    def close(self) -> None:
        pass

    def _activities(self, question: Question) -> Iterator[Activity]:
        name, args, path = question.call.syscall, question.args, question.call.paths[0]
        if name in _CLOCKS:
            clock = args[0] & 0xFFFFFFFF if name == "clock_gettime" else 0
            if clock in vdso.WALL_CLOCKS:
                yield ClockRead(through_vdso=args[3] == vdso.MARK)
            elif clock in vdso.MONOTONIC_CLOCKS:
                self.witness.saw_monotonic_reads(1)
        elif name == "getrandom":
            like_key = self.phase is Phase.TESTING and args[1:3] == [8, os.GRND_NONBLOCK]
            space = self._address_space(question) if like_key else None
            yield EntropyDraw("", stacks.is_allocator_key(space, question.instruction, args[0]))
        elif name in FAMILIES["read"] and path in ENTROPY_DEVICES:
            yield EntropyDraw(path.decode())
        elif name in ("connect", *SENDS) and path.startswith(b"socket:"):
            yield from self._traffic(question)
        elif name in (*_FILE_CALLS, *_OPENS) and self._would_change_files(question):
            changed = question.call.paths[-1:] if name in _CREATIONS else question.call.paths
            yield from (FileChange(os.fsdecode(each)) for each in changed)

    def _traffic(self, question: Question) -> Iterator[Traffic]:
        call, args = question.call, question.args
        link = self.proc.path(f"{call.thread}/fd/{args[0] & 0xFFFFFFFF}")
        protocol = os.getxattr(link, "system.sockprotoname")
        flags = 0 if call.syscall in WRITES else args[2 if call.syscall == "sendmsg" else 3]
        if call.syscall == "connect" or (b"TCP" in protocol and flags & socket.MSG_FASTOPEN):
            # Connecting a UDP socket sends nothing; resolvers do it to rank addresses.
            named = Transfer(self.proc, question).destination()
            if b"TCP" in protocol and (destination := sockets.parse_sockaddr("tcp", named)):
                yield Traffic(destination)
        elif protocol.startswith(b"UDP"):
            inode = int(call.paths[0][8:-1])
            known = (
                each for each in sockets_of(self.proc, call.thread, "udp") if each.inode == inode
            )
            own = next(known, None)
            for message in range(min(args[2], 1024) if call.syscall == "sendmmsg" else 1):
                transfer = Transfer(self.proc, question, message)
                destination = sockets.parse_sockaddr("udp", transfer.destination())
                if destination := destination or (own.remote if own else None):
                    payload = transfer.data(DNS_PAYLOAD_BYTES)
                    yield Traffic(destination, own.local.port if own else 0, payload)

    def _would_change_files(self, question: Question) -> bool:
        """eBPF sees whether a call succeeded. Here the usual failures are foreseen instead."""
        call, args = question.call, question.args
        flags = os.O_CREAT if call.syscall == "creat" else 0
        if call.syscall in _OPENS:
            flags = args[_OPENS[call.syscall]]
        elif call.syscall == "openat2":
            (flags,) = struct.unpack("=Q", self.proc.read_memory(call.thread, args[2], 8))
        if call.syscall in FAMILIES["open"] and not flags & sum(_TO_CHANGE):
            return False
        creates = call.syscall in _CREATIONS
        path = self.proc.path(f"{call.thread}/root") + os.fsdecode(call.paths[-creates])
        if not os.path.lexists(path):
            return bool(creates or flags & os.O_CREAT) and os.access(os.path.dirname(path), os.W_OK)
        guarded = os.path.dirname(path) if call.syscall in _REMOVALS else path
        return not creates and (os.path.islink(path) or os.access(guarded, os.W_OK))

    def _frames(self, question: Question, activity: Activity) -> tuple[Frame, ...]:
        if self.phase is not Phase.TESTING or isinstance(activity, FileChange):
            return ()
        thread, args = question.call.thread, question.args
        with contextlib.suppress(OSError, ValueError, IndexError):
            space = self._address_space(question)
            frame, stack = args[4:6] if args[3] == vdso.MARK else (None, self._stack_of(thread))
            scanned, chained = stacks.read_stack(self.proc, thread, space, stack or 0, frame)
            return stacks.name_frames(space, question.instruction, scanned, chained)
        return ()

    def _stack_of(self, thread: int) -> int:
        return int(self.proc.read(f"{thread}/syscall").split()[-2], 16)

    def _address_space(self, question: Question) -> AddressSpace:
        thread, cached = question.call.thread, self._space
        if not cached or cached[0] != thread:
            cached = self._space = (thread, AddressSpace(self.proc, thread))
        return cached[1]
