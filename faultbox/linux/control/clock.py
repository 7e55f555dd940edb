"""A wall clock of the service's own: in its vDSO, and for the syscalls that go around that."""

import contextlib
import errno
import struct
import time
from collections.abc import Callable
from functools import partial

from faultbox.linux.carrier import Carrier, Question
from faultbox.linux.control import deadlines
from faultbox.linux.seccomp import Condition
from faultbox.linux.watch import vdso
from faultbox.linux.watch.feed import ask_about
from faultbox.linux.watch.watch import STARTS, is_start
from faultbox.model.errors import InjectionError, SpecError
from faultbox.model.quantities import SECOND
from faultbox.model.services import LATEST_TIME, ClockSetting

_READS = (
    Condition("gettimeofday"),
    Condition("time"),
    *(Condition("clock_gettime", 0, 0xFFFFFFFF, clock) for clock in vdso.WALL_CLOCKS),
)


class ServiceClock:
    """A `Claimant`. It lasts as long as the service, so time never goes back between tests."""

    conditions = frozenset((*STARTS, *_READS, *deadlines.CONDITIONS))
    entries = tuple(map(ask_about, sorted({each.syscall for each in conditions})))

    def __init__(
        self,
        setting: ClockSetting,
        carrier: Carrier,
        processes: Callable[[], list[int]],
        on_error: Callable[[InjectionError], None],
    ) -> None:
        now = time.time_ns()
        start = now + setting.offset_ns if setting.start_ns is None else setting.start_ns
        self._word = vdso.ClockWord(start if setting.frozen else start - now, setting.frozen)
        self._carrier = carrier
        self._processes = processes
        self._on_error = on_error
        self._deadlines = deadlines.Deadlines(carrier)

    def now(self) -> int:
        return self._word.nanoseconds + (0 if self._word.frozen else time.time_ns())

    def advance(self, nanoseconds: int) -> None:
        if self.now() + nanoseconds > LATEST_TIME:
            raise SpecError("that would take the clock past the year 2261")
        self._word = self._word._replace(nanoseconds=self._word.nanoseconds + nanoseconds)
        # Each process has a copy. Later rounds find what was forked from one not yet reached.
        done: set[int] = set()
        for _ in range(4):
            for pid in set(self._processes()) - done:
                done.add(pid)
                self._in_reach(partial(vdso.set_clock, self._carrier.proc, pid, self._word))

    def before(self, question: Question) -> bool:
        proc, thread = self._carrier.proc, question.call.thread
        if is_start(question):
            self._in_reach(partial(vdso.patch_new_program, proc, thread, self._word))
            # In case the clock was advanced meanwhile.
            self._in_reach(lambda: vdso.set_clock(proc, thread, self._word))
        return False

    def claim(self, question: Question) -> Callable[[], None] | None:
        name = question.call.syscall
        if name in deadlines.SYSCALLS:
            return partial(self._wait, question)
        is_wall = name == "clock_gettime" and question.args[0] & 0xFFFFFFFF in vdso.WALL_CLOCKS
        return (
            partial(self._read, question) if is_wall or name in ("gettimeofday", "time") else None
        )

    def _wait(self, question: Question) -> None:
        self._in_reach(partial(self._deadlines.translate, question, self.now() - time.time_ns()))
        self._carrier.proceed(question.id)

    def _read(self, question: Question) -> None:
        name, thread, args = question.call.syscall, question.call.thread, question.args
        proc, (seconds, nanoseconds) = self._carrier.proc, divmod(self.now(), SECOND)
        with contextlib.suppress(*vdso.UNMAPPED):
            start, end = vdso.areas(proc, thread)["vdso"]
            # The vDSO's own fallback: the trampoline that called it adds the offset.
            if start <= question.instruction < end:
                self._carrier.proceed(question.id)
                return
        writes = {
            "clock_gettime": [(args[1], struct.pack("=qq", seconds, nanoseconds))],
            "gettimeofday": [
                (args[0], struct.pack("=qq", seconds, nanoseconds // 1000)),
                (args[1], bytes(8)),
            ],
            "time": [(args[0], struct.pack("=q", seconds))],
        }[name]
        try:
            for address, data in writes:
                if address or name == "clock_gettime":
                    proc.write_memory(thread, address, data)
        except (OSError, OverflowError):
            self._carrier.answer(question.id, errno.EFAULT)
        else:
            self._carrier.answer(question.id, 0, seconds if name == "time" else 0)

    def _in_reach(self, work: Callable[[], None]) -> None:
        try:
            work()
        except vdso.UNMAPPED:
            pass
        except OSError as error:
            self._on_error(out_of_reach("clock", error))


def out_of_reach(what: str, error: OSError) -> InjectionError:
    return InjectionError(
        f"a process's {what} cannot be controlled: {error.strerror}",
        "Run Faultbox as root with CAP_SYS_PTRACE (in Docker: --cap-add SYS_PTRACE).",
    )
