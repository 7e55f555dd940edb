"""Builds the filter that the shim installs."""

import errno
import os
from functools import lru_cache

from faultbox.linux.syscalls import libseccomp, numbers


@lru_cache(maxsize=64)
def build_filter(syscalls: frozenset[str]) -> bytes:
    """A program that sends these syscalls to the listener and allows the rest."""
    seccomp = libseccomp()
    program = seccomp.SyscallFilter(seccomp.ALLOW)
    # Another architecture's calls have other numbers and would slip past every rule.
    program.set_attr(seccomp.Attr.ACT_BADARCH, seccomp.KILL_PROCESS)
    # So would io_uring. Runtimes fall back to plain calls when it is missing.
    program.add_rule(seccomp.ERRNO(errno.ENOSYS), numbers()["io_uring_setup"])
    for name in sorted(syscalls & numbers().keys() - {"io_uring_setup"}):
        program.add_rule(seccomp.NOTIFY, numbers()[name])
    with open(os.memfd_create("filter"), "w+b") as file:
        program.export_bpf(file)
        file.seek(0)
        return file.read()
