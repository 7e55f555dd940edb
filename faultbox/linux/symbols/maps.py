"""A process's mappings, and the files behind them."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from faultbox.linux.procfs import ProcFS

DELETED = " (deleted)"
_PAGE = 4096


class File(NamedTuple):
    path: str
    device: int
    # Zero for anonymous memory.
    inode: int


class Mapping(NamedTuple):
    start: int
    end: int
    executable: bool
    offset: int
    file: File


def read_maps(proc: ProcFS, pid: int) -> list[Mapping]:
    mappings = []
    for line in proc.read(f"{pid}/maps").split(b"\n")[:-1]:
        span, access, offset, device, inode, *name = line.split(None, 5)
        start, end = span.split(b"-")
        major, minor = device.split(b":")
        path = os.fsdecode(b"".join(name)).removesuffix(DELETED).replace("\\012", "\n")
        file = File(path, os.makedev(int(major, 16), int(minor, 16)), int(inode))
        mappings.append(
            Mapping(int(start, 16), int(end, 16), b"x" in access, int(offset, 16), file)
        )
    if not mappings:
        raise ProcessLookupError(errno.ESRCH, f"process {pid} has ended")
    return mappings


@contextmanager
def open_mapped(proc: ProcFS, pid: int, first: Mapping) -> Iterator[int]:
    """Opens the file of which `first` is the lowest mapping, and never its replacement."""
    inside = f"{pid}/root{first.file.path}"
    # map_files needs a capability. The bare path serves a chroot, and a process that has ended.
    names = [f"{pid}/map_files/{first.start:x}-{first.end:x}", inside, f"{pid}/exe"]
    for name in [*names, first.file.path]:
        with ExitStack() as stack:
            try:
                descriptor = _open_regular(proc, name)
            except OSError:
                continue
            stack.callback(os.close, descriptor)
            if _is_mapped(proc, pid, first, descriptor, by_own_path=name == inside):
                yield descriptor
                return
    raise FileNotFoundError(errno.ENOENT, "the mapped file is out of reach", first.file.path)


def _open_regular(proc: ProcFS, name: str) -> int:
    """Looks first, because merely opening a device or a FIFO has effects."""
    handle = proc.open(name, os.O_PATH)
    try:
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            raise OSError(errno.EINVAL, "not a regular file", name)
        return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY)
    finally:
        os.close(handle)


def _is_mapped(proc: ProcFS, pid: int, first: Mapping, descriptor: int, by_own_path: bool) -> bool:
    status = os.fstat(descriptor)
    same_inode = status.st_ino == first.file.inode
    if same_inode and status.st_dev == first.file.device:
        return True
    # On overlayfs and btrfs, maps and stat may disagree. The first page holds the build id.
    if same_inode or by_own_path:
        with suppress(OSError):
            page = os.pread(descriptor, _PAGE, first.offset)
            if loaded := proc.read_memory(pid, first.start, len(page)):
                return loaded == page
    return same_inode
