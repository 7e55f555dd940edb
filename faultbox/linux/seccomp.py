"""Builds the filter that the shim installs."""

import errno
import os
from functools import lru_cache
from typing import NamedTuple

from faultbox.linux import libc
from faultbox.linux.syscalls import libseccomp, numbers

_SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE_RECV = 1, 1 << 3, 1 << 5


class Condition(NamedTuple):
    """Picks the calls whose argument, under the mask, has the value; by default all of them."""

    syscall: str
    argument: int = 0
    mask: int = 0
    value: int = 0
    # Another argument, which must not be zero; -1 for none.
    not_null: int = -1


def calls_outlast_signals() -> bool:
    """The kernel checks the flags before it finds that there is no filter to install."""
    try:
        libc.syscall("seccomp", _SET_MODE_FILTER, _NEW_LISTENER | _WAIT_KILLABLE_RECV, None)
    except OSError as error:
        return error.errno == errno.EFAULT
    return False


@lru_cache(maxsize=64)
def build_filter(syscalls: frozenset[str], watched: frozenset[Condition] = frozenset()) -> bytes:
    """A program that sends these calls to the listener and allows the rest."""
    syscalls |= {each.syscall for each in watched if not each.mask}
    seccomp = libseccomp()
    program = seccomp.SyscallFilter(seccomp.ALLOW)
    # Another architecture's calls have other numbers and would slip past every rule.
    program.set_attr(seccomp.Attr.ACT_BADARCH, seccomp.KILL_PROCESS)
    # So would io_uring. Runtimes fall back to plain calls when it is missing.
    program.add_rule(seccomp.ERRNO(errno.ENOSYS), numbers()["io_uring_setup"])
    for name in sorted(syscalls & numbers().keys() - {"io_uring_setup"}):
        program.add_rule(seccomp.NOTIFY, numbers()[name])
    for name, argument, mask, value, not_null in sorted(watched):
        if name in numbers() and name not in syscalls:
            tests = [seccomp.Arg(argument, seccomp.MASKED_EQ, mask, value)]
            tests += [seccomp.Arg(not_null, seccomp.NE, 0)] if not_null >= 0 else []
            program.add_rule(seccomp.NOTIFY, numbers()[name], *tests)
    with open(os.memfd_create("filter"), "w+b") as file:
        program.export_bpf(file)
        file.seek(0)
        return file.read()
