"""Absolute deadlines: a service sets them by its own clock, and the kernel reads the real one.

A call's arguments cannot be changed, so the deadline is rewritten where it lies in memory.
"""

import re
import struct

from faultbox.linux.carrier import Carrier, Question
from faultbox.linux.seccomp import Condition
from faultbox.linux.watch.vdso import WALL_CLOCKS
from faultbox.model.quantities import SECOND

_TIMESPEC = struct.Struct("=qq")
_ABSOLUTE, _FUTEX_REALTIME, _FUTEX_LOCK_PI, _FUTEX_COMMAND = 1, 256, 6, 127
_REMEMBERED = 4096
_LONGEST_PERIOD = 60 * SECOND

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
        # What was last written, by thread and address.
        self._written: dict[tuple[int, int], int] = {}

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
        # A loop passes what we wrote again, as it is or a period later.
        since = deadline - self._written.get((thread, address), -(2**63))
        if not 0 <= since <= min(abs(ahead_ns) // 2, _LONGEST_PERIOD):
            deadline = max(deadline - ahead_ns, 1)
            proc.write_memory(thread, address, _TIMESPEC.pack(*divmod(deadline, SECOND)))
        if len(self._written) >= _REMEMBERED:
            self._written.clear()
        self._written[thread, address] = deadline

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
            file, pattern = "timers", rb"(?s)ID: %d\n.*?ClockID: (-?\d+)" % first
        clock = re.search(pattern, self._carrier.proc.read(f"{question.call.thread}/{file}"))
        # The interval comes first in a timer's setting.
        return args[2] + _TIMESPEC.size if clock and args[2] and int(clock[1]) in WALL_CLOCKS else 0
