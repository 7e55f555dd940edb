"""Reads a /proc, which may be that of another PID namespace."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator

# What looking into a process raises once it has ended.
GONE = (FileNotFoundError, ProcessLookupError)
_PF_EXITING = 0x4
_PF_KTHREAD = 0x200000


class ProcFS:
    def __init__(self, folder: int) -> None:
        self._folder = folder

    @classmethod
    def own(cls) -> "ProcFS":
        return cls(os.open("/proc", os.O_RDONLY | os.O_DIRECTORY))

    def close(self) -> None:
        folder, self._folder = self._folder, -1
        if folder >= 0:
            os.close(folder)

    def path(self, name: str) -> str:
        """For the calls that take no folder descriptor."""
        return f"/proc/self/fd/{self._folder}/{name}"

    def open(self, name: str, flags: int = os.O_RDONLY) -> int:
        return os.open(name, flags, dir_fd=self._folder)

    def read(self, name: str) -> bytes:
        with open(self.open(name), "rb", buffering=0) as file:
            return file.readall()

    def link(self, name: str) -> str:
        return os.readlink(name, dir_fd=self._folder)

    def numbered(self, name: str = ".") -> list[int]:
        """The entries of a folder that are numbers: processes, threads or descriptors."""
        folder = self.open(name, os.O_RDONLY | os.O_DIRECTORY)
        try:
            return sorted(int(entry) for entry in os.listdir(folder) if entry.isdigit())
        finally:
            os.close(folder)

    def read_memory(self, pid: int, address: int, length: int) -> bytes:
        memory = self.open(f"{pid}/mem")
        try:
            return os.pread(memory, length, address) if address < 2**63 else b""
        finally:
            os.close(memory)

    def write_memory(self, pid: int, address: int, data: bytes) -> None:
        memory = self.open(f"{pid}/mem", os.O_WRONLY)
        try:
            os.pwrite(memory, data, address)
        finally:
            os.close(memory)

    def status(self, pid: int, field: str) -> list[str]:
        for line in self.read(f"{pid}/status").decode(errors="replace").splitlines():
            if line.startswith(f"{field}:"):
                return line.split()[1:]
        return []

    def inner_id(self, pid: int) -> int:
        """A thread's id in its own PID namespace."""
        return int(self.status(pid, "NSpid")[-1])

    def namespace(self, pid: int | str, kind: str) -> int:
        return os.stat(f"{pid}/ns/{kind}", dir_fd=self._folder).st_ino

    def is_kernel_thread(self, pid: int) -> bool:
        stat = self._stat(pid)
        return bool(stat and int(stat[6]) & _PF_KTHREAD)

    def ancestors(self, pid: int) -> Iterator[int]:
        while pid := self.parent(pid):
            yield pid

    def is_exiting(self, pid: int) -> bool:
        """True from the moment a process starts to die, before its sockets close."""
        stat = self._stat(pid)
        return not stat or bool(int(stat[6]) & _PF_EXITING)

    def has_ended(self, pid: int) -> bool:
        """Its first thread is dying or dead, and it has no other."""
        try:
            stat = self._readable_stat(pid)
        except GONE:
            return True
        return bool(int(stat[6]) & _PF_EXITING) and int(stat[17]) == 1

    def is_stopped(self, pid: int) -> bool:
        """Or gone."""
        stat = self._stat(pid)
        return not stat or stat[0] in b"TZ"

    def parent(self, pid: int) -> int:
        stat = self._stat(pid)
        return int(stat[1]) if stat else 0

    def descendants(self, root: int) -> list[int]:
        children = defaultdict(list)
        for pid in self.numbered():
            children[self.parent(pid)].append(pid)
        found = list(children[root])
        for pid in found:
            found += children[pid]
        return found

    def sockets(self, pid: int) -> Iterator[tuple[int, int]]:
        """Descriptors and their inodes. Raises PermissionError when we may not look."""
        with contextlib.suppress(*GONE):
            for descriptor in self.numbered(f"{pid}/fd"):
                with contextlib.suppress(FileNotFoundError):
                    if (target := self.link(f"{pid}/fd/{descriptor}")).startswith("socket:["):
                        yield descriptor, int(target[8:-1])

    def socket_inodes(self, pid: int) -> Iterator[int]:
        return (inode for _, inode in self.sockets(pid))

    def command_line(self, pid: int) -> str:
        try:
            return self.read(f"{pid}/cmdline").replace(b"\0", b" ").decode(errors="replace").strip()
        except OSError:
            return ""

    def _stat(self, pid: int) -> list[bytes]:
        """No fields when the process is gone or hidden."""
        try:
            return self._readable_stat(pid)
        except (*GONE, PermissionError):
            return []

    def _readable_stat(self, pid: int) -> list[bytes]:
        """The fields after the name."""
        return self.read(f"{pid}/stat").rpartition(b")")[2].split()
