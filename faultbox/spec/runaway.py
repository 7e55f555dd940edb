"""Keeps a spec that takes all memory, or crashes the interpreter, from taking Faultbox with it.

Starlark lets us look in only between instructions. One instruction can ask for any amount, and its
allocator then aborts the process.
"""

import faulthandler
import os
import resource
import signal
import time
from collections.abc import Callable

from faultbox.model.errors import SpecError

_PAGE = resource.getpagesize()
# What one evaluation may add to the process.
MOST_BYTES = os.sysconf("SC_PHYS_PAGES") * _PAGE // 2
_LOOK_EVERY_SECONDS = 0.02
_PANIC_SIGNS = ("out of memory", "must not exceed", "capacity overflow")
# Columns of /proc/self/statm.
_RESIDENT, _DATA = 1, 5

# Rust deadlocks if memory runs out as it prints a backtrace. This leaves os.environ, and so the
# environment of services, as it is.
os.unsetenv("RUST_BACKTRACE")


def out_of_memory() -> SpecError:
    return SpecError(
        "the spec uses too much memory",
        "Look for a huge list or string, or for a loop that keeps adding to one.",
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Some allocations end in a Rust panic, whose class cannot be imported."""
    is_panic = type(error).__name__ == "PanicException"
    return is_panic and any(sign in str(error) for sign in _PANIC_SIGNS)


class MemoryWatch:
    def __init__(self) -> None:
        self._ceiling = _statm(_RESIDENT) + MOST_BYTES
        self._next_look = 0.0

    def excess(self) -> SpecError | None:
        if (now := time.monotonic()) < self._next_look:
            return None
        self._next_look = now + _LOOK_EVERY_SECONDS
        return out_of_memory() if _statm(_RESIDENT) > self._ceiling else None


def try_in_a_copy(run: Callable[[], None]) -> None:
    """Runs it in a silent, capped copy of this process. Raises SpecError if that is fatal."""
    if not (copy := os.fork()):
        code = 1
        try:
            _confine()
            run()
            code = 0
        except BaseException as error:
            # The real run meets any other error again, after what the spec prints before it.
            code = int(error.__cause__ is not None and is_out_of_memory(error.__cause__))
        finally:
            os._exit(code)
    try:
        _, status = os.waitpid(copy, 0)
    except BaseException:
        os.kill(copy, signal.SIGKILL)
        os.waitpid(copy, 0)
        raise
    if os.waitstatus_to_exitcode(status) == -signal.SIGSEGV:
        raise SpecError(
            "the spec makes a value that is nested too deeply",
            "Look for a loop that puts a list or a dict inside another.",
        )
    if status:
        raise out_of_memory()


def _confine() -> None:
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap = _statm(_DATA) + MOST_BYTES
    if soft == resource.RLIM_INFINITY or cap < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))


def _statm(column: int) -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read().split()[column]) * _PAGE
