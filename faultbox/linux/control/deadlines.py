"""Absolute deadlines: a service sets them by its own clock, and the kernel reads the real one.

A call's arguments cannot be changed, so the deadline is rewritten where it lies in memory.
"""

import re
import struct
from collections import OrderedDict
from typing import TypeVar

from faultbox.linux.carrier import Carrier, Question
from faultbox.linux.seccomp import Condition
from faultbox.linux.watch.vdso import WALL_CLOCKS
from faultbox.model.quantities import SECOND

_TIMESPEC = struct.Struct("=qq")
_ABSOLUTE, _FUTEX_REALTIME, _FUTEX_LOCK_PI, _FUTEX_COMMAND = 1, 256, 6, 127
_REMEMBERED = 65536
_Key = TypeVar("_Key")
_MICROSECOND, _MILLISECOND = SECOND // 10**6, SECOND // 10**3

CONDITIONS = (
    Condition("futex", 1, _FUTEX_REALTIME, _FUTEX_REALTIME, not_null=3),
    Condition("futex", 1, _FUTEX_COMMAND, _FUTEX_LOCK_PI, not_null=3),
    Condition("futex_waitv"),
    Condition("clock_nanosleep", 1, _ABSOLUTE, _ABSOLUTE),
    Condition("timerfd_settime", 1, _ABSOLUTE, _ABSOLUTE),
    Condition("timer_settime", 1, _ABSOLUTE, _ABSOLUTE),
    Condition("mq_timedsend"),
    Condition("mq_timedreceive"),
)
SYSCALLS = frozenset(each.syscall for each in CONDITIONS)


class Deadlines:
    def __init__(self, carrier: Carrier) -> None:
        self._carrier = carrier
        # Deadlines in real time: the last at each thread and address, and all recent ones.
        self._last: OrderedDict[tuple[int, int], int] = OrderedDict()
        self._recent: OrderedDict[int, int] = OrderedDict()

    def translate(self, question: Question, ahead_ns: int) -> None:
        """`ahead_ns` is how far the service's clock is ahead of the real one."""
        proc, thread = self._carrier.proc, question.call.thread
        if not (address := self._address(question)):
            return
        try:
            seconds, nanoseconds = _TIMESPEC.unpack(
                proc.read_memory(thread, address, _TIMESPEC.size)
            )
        except PermissionError:
            raise
        except (OSError, struct.error):
            return  # A bad pointer is for the kernel to refuse.
        deadline = seconds * SECOND + nanoseconds
        # Zero disarms a timer, and the far future means "never".
        if not 0 < deadline < 2**63 or not 0 <= nanoseconds < SECOND:
            return
        if not self._is_translated(deadline, (thread, address), ahead_ns):
            # Never a round shift, so that a fresh deadline does not look like the next period's.
            shift = ahead_ns if ahead_ns % _MICROSECOND else ahead_ns - 1
            deadline = max(deadline - shift, 1)
            proc.write_memory(thread, address, _TIMESPEC.pack(*divmod(deadline, SECOND)))
        _remember(self._last, (thread, address), deadline)
        _remember(self._recent, deadline, deadline)

    def _is_translated(self, deadline: int, place: tuple[int, int], ahead_ns: int) -> bool:
        """Programs pass what we wrote again: as it is, from any thread, or a period later."""
        if deadline in self._recent:
            return True
        period = deadline - self._last.get(place, 2**64)
        # An odd period, such as a sixtieth of a second, shows only against a far larger offset.
        is_short = period <= SECOND and abs(ahead_ns) >= 60 * SECOND
        return period >= 0 and (period % _MILLISECOND == 0 or is_short)

    def _address(self, question: Question) -> int:
        """Of the call's deadline on a wall clock; 0 if it has none."""
        name, args = question.call.syscall, question.args
        first = args[0] & 0xFFFFFFFF
        if name == "futex":
            is_wall = args[1] & _FUTEX_REALTIME or args[1] & _FUTEX_COMMAND == _FUTEX_LOCK_PI
            return args[3] if is_wall else 0
        if name == "futex_waitv":
            return args[3] if args[4] & 0xFFFFFFFF == 0 else 0
        if name.startswith("mq_"):
            return args[4]
        if not args[1] & _ABSOLUTE:
            return 0
        if name == "clock_nanosleep":
            return args[2] if first in WALL_CLOCKS else 0
        file, pattern = f"fdinfo/{first}", rb"clockid:\s*(\d+)"
        if name == "timer_settime":
            file, pattern = "timers", rb"(?ms)^ID: %d\n.*?ClockID: (-?\d+)" % first
        clock = re.search(pattern, self._carrier.proc.read(f"{question.call.thread}/{file}"))
        # The interval comes first in a timer's setting.
        return args[2] + _TIMESPEC.size if clock and args[2] and int(clock[1]) in WALL_CLOCKS else 0


def _remember(memory: OrderedDict[_Key, int], key: _Key, deadline: int) -> None:
    memory[key] = deadline
    memory.move_to_end(key)
    if len(memory) > _REMEMBERED:
        memory.popitem(last=False)
