"""Which arguments of a syscall name a file.

The shim has no such knowledge of its own: it gets these descriptions with each table.
"""

from typing import NamedTuple

ABSENT = -1


class Operand(NamedTuple):
    """Argument positions: of a descriptor, of a path, or of a folder and a path inside it."""

    fd: int = ABSENT
    path: int = ABSENT


_BY_SHAPE: dict[tuple[Operand, ...], str] = {
    (Operand(fd=0),): """
        read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 close lseek
        fsync fdatasync sync_file_range syncfs ftruncate fallocate fadvise64 readahead flock
        fcntl ioctl fstat fstatfs fchmod fchown fchdir getdents getdents64 dup dup2 dup3
        fsetxattr fgetxattr flistxattr fremovexattr connect bind listen accept accept4 shutdown
        sendto sendmsg sendmmsg recvfrom recvmsg recvmmsg getsockopt setsockopt getsockname
        getpeername vmsplice""",
    (Operand(fd=4),): "mmap",
    (Operand(fd=0), Operand(fd=1)): "sendfile tee",
    (Operand(fd=2), Operand(fd=0)): "splice copy_file_range",
    (Operand(path=0),): """
        open creat stat lstat access truncate chdir chroot mkdir rmdir unlink readlink chmod
        chown lchown mknod utime utimes statfs execve setxattr lsetxattr getxattr lgetxattr
        listxattr llistxattr removexattr lremovexattr""",
    (Operand(path=1),): "symlink inotify_add_watch",
    (Operand(path=0), Operand(path=1)): "rename link",
    (Operand(0, 1),): """
        openat openat2 mkdirat mknodat unlinkat newfstatat statx faccessat faccessat2 fchmodat
        fchmodat2 fchownat readlinkat utimensat futimesat execveat""",
    (Operand(1, 2),): "symlinkat",
    (Operand(0, 1), Operand(2, 3)): "renameat renameat2 linkat",
}

OPERANDS: dict[str, tuple[Operand, ...]] = {
    name: shape for shape, listed in _BY_SHAPE.items() for name in listed.split()
}
