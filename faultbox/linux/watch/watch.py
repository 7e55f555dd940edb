"""The watch over one service: a feed, and the care of its processes' vDSOs."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Literal

from faultbox.linux.carrier import Question
from faultbox.linux.seccomp import Condition
from faultbox.linux.watch import vdso
from faultbox.linux.watch.feed import Feed, ask_about
from faultbox.linux.wire import OWN_CALL
from faultbox.model.observations import Phase

VdsoMethod = Literal["patched", "hidden"]

_ALL_BITS = 2**64 - 1
_ARCH_SET_FS, _CLONE_VM = 0x1002, 0x100
_EXECS = ("execve", "execveat")
# A new program makes one of these before it looks at the vDSO: glibc the first, Go and musl the
# second. Catching the exec itself would take ptrace.
STARTS = (Condition("brk", 0, _ALL_BITS, 0), Condition("arch_prctl", 0, _ALL_BITS, _ARCH_SET_FS))
# After these, a process's count of monotonic reads would be lost or copied.
_DEPARTURES = (*map(Condition, (*_EXECS, "exit_group")),)
_FORKS = (Condition("fork"), Condition("clone", 0, _CLONE_VM, 0))
# A program without libc may make no start, and often ends with this.
_THREAD_EXIT = Condition("exit")
# How long a program that has only just been executed is given to make its start.
_START_PATIENCE, _START_POLL = 2.0, 0.002


def is_start(question: Question) -> bool:
    name, args = question.call.syscall, question.args
    return any(each.syscall == name and args[0] == each.value for each in STARTS)


class Watch:
    def __init__(
        self, feed: Feed, method: VdsoMethod | None, processes: Callable[[], list[int]]
    ) -> None:
        """`method` is None when the service's execs cannot be intercepted."""
        self._feed = feed
        self._method = method
        self._processes = processes
        # Threads that have called exec, and made no start since.
        self._unstarted: set[int] = set()
        patching = (*STARTS, *_DEPARTURES, *_FORKS, _THREAD_EXIT)
        hooks = {"patched": patching, "hidden": _DEPARTURES, None: ()}[method]
        self._hooks = {hook.syscall: hook for hook in hooks}
        self.conditions = feed.conditions.union(hooks)
        self.entries = (*feed.entries, *map(ask_about, self._hooks))

    def before(self, question: Question) -> bool:
        """For a call that is about to happen. Returns whether to hide the vDSO after it."""
        call = question.call
        hook = self._hooks.get(call.syscall)
        if hook is None or question.args[hook.argument] & hook.mask != hook.value:
            self._feed.before(question)
            return False
        if hook is _THREAD_EXIT and call.thread not in self._unstarted:
            return False
        self._unstarted.discard(call.thread)
        if call.syscall in _EXECS:
            self._unstarted.add(call.thread)
        with self._inspecting():
            if hook in STARTS:
                vdso.patch_new_program(self._feed.proc, call.thread)
            elif question.args[5] != OWN_CALL:
                self._feed.settle()
                self._collect(call.thread)
        return self._method == "hidden" and call.syscall in _EXECS

    def begin_restart(self) -> None:
        self._feed.enter(Phase.STARTING)

    def begin_test(self) -> None:
        self._feed.enter(Phase.TESTING)

    def end_test(self) -> None:
        self._feed.enter(Phase.STOPPING)
        self._feed.settle()
        deadline = time.monotonic() + _START_PATIENCE
        for pid in self._processes() if self._method else ():
            with self._inspecting():
                self._collect(pid, deadline)

    def settle(self) -> None:
        self._feed.settle()

    def close(self) -> None:
        self._feed.close()

    def _collect(self, pid: int, deadline: float = 0) -> None:
        proc, witness = self._feed.proc, self._feed.witness
        if self._method == "hidden":
            if not vdso.is_hidden(proc, pid):
                witness.missed(
                    "the vDSO could be neither patched nor hidden, so clock reads go unseen"
                )
            return
        while (reads := vdso.take_monotonic_count(proc, pid)) is None:
            if time.monotonic() >= deadline:
                witness.missed(
                    "the clock reads of a program without a C library go unseen, "
                    "unless FAULTBOX_VDSO is set to hide"
                )
                return
            time.sleep(_START_POLL)
        witness.saw_monotonic_reads(reads)

    @contextlib.contextmanager
    def _inspecting(self) -> Iterator[None]:
        try:
            yield
        except vdso.UNMAPPED:
            pass  # The process is gone.
        except OSError as error:
            self._feed.witness.missed(
                f"a process's vDSO is out of reach ({error.strerror}), so its clock reads go unseen"
            )
