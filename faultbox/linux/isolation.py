"""Gives the calling process a network of its own, and ties its life to its parent's."""

import ctypes
import fcntl
import os
import signal
import socket
import struct
from pathlib import Path

from faultbox.linux import capabilities, libc
from faultbox.model.errors import FaultboxError

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_PR_SET_PDEATHSIG = 1
_CAPABILITY_VERSION = 0x20080522


def enter_own_network() -> None:
    """Only loopback exists there. The process must have a single thread."""
    try:
        if capabilities.has("CAP_SYS_ADMIN") and capabilities.has("CAP_NET_ADMIN"):
            libc.call("unshare", _CLONE_NEWNET)
            _raise_loopback()
        else:
            _enter_through_user_namespace()
    except OSError as error:
        raise FaultboxError(
            f"--jobs needs a network namespace for each worker, and got none: {error.strerror}",
            "Run with CAP_SYS_ADMIN and CAP_NET_ADMIN (docker run --privileged), allow "
            "unprivileged user namespaces, or leave --jobs out.",
        ) from error


def die_with(parent: int) -> None:
    """A change of credentials undoes this, so it comes after `enter_own_network`."""
    libc.call("prctl", _PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def _enter_through_user_namespace() -> None:
    uid, gid = os.geteuid(), os.getegid()
    libc.call("unshare", _CLONE_NEWUSER | _CLONE_NEWNET)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
    Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    _raise_loopback()
    if uid:
        # They count only in here, and would pass for the privileges that eBPF needs.
        libc.call("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24))


def _raise_loopback() -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
