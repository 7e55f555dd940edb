"""Looks into a blocked call from here, for a shim that lacks the rights to (see shim/caller.c)."""

import ctypes
import errno
import os

from faultbox.linux import libc
from faultbox.linux.carrier import Question
from faultbox.linux.procfs import GONE, ProcFS
from faultbox.model.operands import ABSENT, OPERANDS, Operand

_AT_FDCWD = -100
_PATH_MAX = 4096
_PIDFD_THREAD = os.O_EXCL


def complete(proc: ProcFS, question: Question, with_descriptor: bool) -> None:
    """Fills in the question's paths and descriptor, and clears `unreadable` if that worked."""
    call, operands = question.call, OPERANDS.get(question.call.syscall, ())
    try:
        first, *others = [_path(proc, question, operand) for operand in operands] or [b""]
        call.paths = (first, *filter(None, others))
        if with_descriptor and question.descriptor is None:
            question.descriptor = borrow(proc, call.thread, _int(question.args[operands[0].fd]))
    except PermissionError:
        return
    question.unreadable = 0


def _path(proc: ProcFS, question: Question, operand: Operand) -> bytes:
    thread, args, name = question.call.thread, question.args, b""
    try:
        if operand.path != ABSENT and args[operand.path]:
            name = proc.read_memory(thread, args[operand.path], _PATH_MAX).partition(b"\0")[0]
        if not name.startswith(b"/"):
            fd = _AT_FDCWD if operand.fd == ABSENT else _int(args[operand.fd])
            start = proc.link(f"{thread}/cwd" if fd == _AT_FDCWD else f"{thread}/fd/{fd}")
            folder = os.fsencode(start.removesuffix(" (deleted)"))
            if not name:
                return folder
            name = folder + b"/" + name
    except PermissionError:
        raise
    except OSError:
        return b""  # A bad descriptor or pointer is for the kernel to refuse.
    return os.path.normpath(b"/" + name.lstrip(b"/"))


def borrow(proc: ProcFS, thread: int, fd: int) -> int | None:
    """None if the thread or its descriptor is gone. Raises PermissionError if out of reach."""
    try:
        handle = _pidfd(proc, thread)
    except GONE:
        return None
    try:
        return libc.syscall("pidfd_getfd", handle, fd, 0)
    except OSError as error:
        is_gone = error.errno in (errno.EBADF, errno.ESRCH)
        if is_gone and not os.path.lexists(proc.path(f"{thread}/fd/{fd}")):
            return None
        raise PermissionError from error
    finally:
        os.close(handle)


def _pidfd(proc: ProcFS, thread: int) -> int:
    """Before Linux 6.9, only the first thread has one."""
    try:
        return os.pidfd_open(thread, _PIDFD_THREAD)
    except OSError:
        return os.pidfd_open(int(proc.status(thread, "Tgid")[0]))


def _int(argument: int) -> int:
    return ctypes.c_int(argument).value
