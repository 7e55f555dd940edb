"""The few calls that Python has no function for."""

import ctypes
import os

from faultbox.linux import syscalls

_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: object) -> int:
    """Raises OSError for a negative result."""
    result: int = getattr(_libc, function)(*arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def syscall(name: str, *arguments: object) -> int:
    return call("syscall", syscalls.numbers()[name], *arguments)
