"""Keeps what each file of a data folder last held durably, so that a power cut can be staged."""

import contextlib
import mmap
import os
import re
import shutil
import stat
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from faultbox.linux.carrier import Carrier, Question
from faultbox.linux.procfs import GONE
from faultbox.linux.seccomp import Condition
from faultbox.linux.transfers import Transfer
from faultbox.linux.watch.feed import ask_about
from faultbox.model.errors import InjectionError
from faultbox.model.families import FAMILIES

_SYNC_ALL = ("sync", "syncfs")
# These name no file, so each is asked about.
_WITHOUT_PATH = (*_SYNC_ALL, "msync")
_REMOVALS = (*FAMILIES["unlink"], *FAMILIES["rename"])
_ON_FILES = (*FAMILIES["fsync"], *FAMILIES["write"], *_REMOVALS)
_FILE_STATE = re.compile(rb"pos:\s*(\d+)\nflags:\s*([0-7]+)")
_MOUNT = re.compile(rb"mnt_id:\s*(\d+)")
_SHARED_MAP = re.compile(rb"^(\w+)-(\w+) ...s (\w+) \S+ \d+ +(/.*)$", re.MULTILINE)
_RWF_SYNCS, _RWF_APPEND = 0x6, 0x10
_MS_ASYNC, _MS_SYNC = 0x1, 0x4
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_CURRENT_POSITION = 2**64 - 1
_ADVICE = "Run as root, with free space in TMPDIR."


class Durability:
    """A `Claimant`. Copies are kept by inode, which is how they follow renames."""

    conditions = frozenset(map(Condition, (*_ON_FILES, *_WITHOUT_PATH)))

    def __init__(
        self,
        carrier: Carrier,
        folder: str,
        root: str,
        glob: bytes,
        store: Path,
        on_error: Callable[[InjectionError], None],
    ) -> None:
        """`folder` and `glob` are as the service sees them, below `root`."""
        self.entries = (
            *map(ask_about, _WITHOUT_PATH),
            *(ask_about(name, glob) for name in _ON_FILES),
        )
        self._carrier = carrier
        self._prefix = os.fsencode(folder) + b"/"
        self._root = root
        self._folder = root.rstrip("/") + folder
        self._store = store
        self._on_error = on_error
        self._lock = threading.Lock()
        # The inodes whose copy holds every write that they have had.
        self._clean: set[int] = set()
        # Files that may be going away, held open so that no new file gets their inode's number.
        self._pinned: dict[int, int] = {}
        store.mkdir(exist_ok=True)

    def before(self, question: Question) -> bool:
        return False

    def claim(self, question: Question) -> Callable[[], None] | None:
        """Not in `before`: a sync that a rule is still delaying has not happened."""
        call = question.call
        is_ours = call.syscall in _ON_FILES and any(p.startswith(self._prefix) for p in call.paths)
        return partial(self._note, question) if is_ours or call.syscall in _WITHOUT_PATH else None

    def holds_files(self) -> bool:
        with contextlib.suppress(OSError):
            return any(True for _ in self._files())
        return False

    def cut_power(self) -> int:
        """Once the service is dead. Returns how many files lost something."""
        changed = 0
        try:
            with self._lock:
                self._forget_removed()
                names = Counter(os.fstat(file).st_ino for file in self._files())
                for file in self._files():
                    status, copy = os.fstat(file), self._copy_of(file)
                    # A file that also has a name elsewhere may be one of the user's own.
                    if status.st_nlink == names[status.st_ino] and not _same_content(file, copy):
                        changed += 1
                        _restore(file, copy)
        except OSError as error:
            message = f"a power cut cannot be staged: {error.strerror}"
            raise InjectionError(message, _ADVICE) from error
        return changed

    def close(self) -> None:
        with self._lock:
            while self._pinned:
                os.close(self._pinned.popitem()[1])
        shutil.rmtree(self._store, ignore_errors=True)

    def _note(self, question: Question) -> None:
        name = question.call.syscall
        try:
            with self._lock:
                # A call that was held may be let go long after a crash has killed its caller.
                os.stat(self._carrier.proc.path(str(question.call.thread)))
                self._forget_removed()
                if name in _SYNC_ALL:
                    for file in self._files():
                        self._keep(file)
                elif name == "msync":
                    self._on_msync(question)
                elif name in _REMOVALS:
                    self._on_removal(question.call.paths)
                else:
                    self._on_descriptor(question)
        except (*GONE, NotADirectoryError):
            pass  # The caller or its file is gone.
        except OSError as error:
            message = f"what a service has made durable cannot be tracked: {error.strerror}"
            self._on_error(InjectionError(message, _ADVICE))
        self._carrier.proceed(question.id)

    def _on_descriptor(self, question: Question) -> None:
        proc, call = self._carrier.proc, question.call
        link = f"{call.thread}/fd/{question.args[0] & 0xFFFFFFFF}"
        status = os.stat(proc.path(link))
        if not stat.S_ISREG(status.st_mode) or not status.st_nlink:
            return
        is_sync = call.syscall in FAMILIES["fsync"]
        offset = None if is_sync else self._durable_offset(question, link, status.st_size)
        if not is_sync and offset is None:
            self._clean.discard(status.st_ino)
            return
        with _closing(proc.open(link)) as file:
            copy = self._copy_of(file)
            if is_sync or status.st_ino not in self._clean or copy.stat().st_size != status.st_size:
                self._keep(file)
        if offset is not None:
            with _closing(os.open(copy, os.O_WRONLY)) as durable:
                os.pwrite(durable, Transfer(proc, question).data(2**31), offset)

    def _durable_offset(self, question: Question, link: str, size: int) -> int | None:
        """Where a synchronous write will land; None for any other write."""
        name, args = question.call.syscall, question.args
        state = _FILE_STATE.search(self._carrier.proc.read(link.replace("/fd/", "/fdinfo/")))
        position, flags = (int(state[1]), int(state[2], 8)) if state else (0, 0)
        own_flags = args[5] if name == "pwritev2" else 0
        if not (flags & os.O_DSYNC or own_flags & _RWF_SYNCS):
            return None
        if flags & os.O_APPEND or own_flags & _RWF_APPEND:
            return size
        offset = args[3] if name.startswith("pwrite") and args[3] != _CURRENT_POSITION else position
        return offset if offset < 2**63 else None

    def _on_msync(self, question: Question) -> None:
        address, length, flags = question.args[:3]
        if flags & (_MS_SYNC | _MS_ASYNC) != _MS_SYNC or address % mmap.PAGESIZE:
            return
        last = address + length + -length % mmap.PAGESIZE
        for found in _SHARED_MAP.finditer(self._carrier.proc.read(f"{question.call.thread}/maps")):
            start, end, offset = (int(number, 16) for number in found.groups()[:3])
            low, high, path = max(start, address), min(end, last), found[4].replace(b"\\012", b"\n")
            if low < high and path.startswith(self._prefix):
                # A file that has been removed has " (deleted)" after its name.
                with (
                    contextlib.suppress(FileNotFoundError),
                    _closing(os.open(self._root + os.fsdecode(path), _READ)) as file,
                ):
                    self._keep_part(file, offset + low - start, high - low)

    def _keep_part(self, file: int, offset: int, length: int) -> None:
        """The file's size too, since the part could not be read back without it."""
        with _closing(os.open(self._copy_of(file), os.O_WRONLY | os.O_CREAT, 0o600)) as copy:
            os.ftruncate(copy, os.fstat(file).st_size)
            os.lseek(copy, offset, os.SEEK_SET)
            while length and (sent := os.sendfile(copy, file, offset, length)):
                offset, length = offset + sent, length - sent

    def _on_removal(self, paths: tuple[bytes, ...]) -> None:
        """The call may yet fail, or never be made, so nothing is forgotten here."""
        source = self._root + os.fsdecode(paths[0])
        if not paths[0].startswith(self._prefix) and stat.S_ISREG(os.lstat(source).st_mode):
            # Syncs elsewhere are not tracked, so what comes from there counts as durable.
            with _closing(os.open(source, _READ)) as file:
                if _mount_of(file) == self._own_mount():
                    self._keep(file)
        is_move_within = all(path.startswith(self._prefix) for path in paths)
        for path in paths[-1:] if is_move_within else paths:
            file = os.open(self._root + os.fsdecode(path), os.O_PATH | os.O_NOFOLLOW)
            inode = os.fstat(file).st_ino
            if not self._copy_of(file).exists() or self._pinned.setdefault(inode, file) != file:
                os.close(file)

    def _forget_removed(self) -> None:
        """A freed inode's number is soon given to a new file, which has never been synced."""
        for inode, file in list(self._pinned.items()):
            if not os.fstat(file).st_nlink:
                self._clean.discard(inode)
                self._copy_of(file).unlink(missing_ok=True)
                os.close(self._pinned.pop(inode))

    def _keep(self, file: int) -> None:
        with self._copy_of(file).open("wb") as copy:
            _pour(file, copy.fileno())
        self._clean.add(os.fstat(file).st_ino)

    def _copy_of(self, file: int) -> Path:
        return self._store / str(os.fstat(file).st_ino)

    def _own_mount(self) -> list[bytes]:
        with _closing(os.open(self._folder, os.O_PATH)) as folder:
            return _mount_of(folder)

    def _files(self) -> Iterator[int]:
        """Each regular file, but none behind a link or in a volume that is mounted inside."""
        mount = self._own_mount()
        for _, _, names, folder in os.fwalk(self._folder):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    if stat.S_ISREG(os.lstat(name, dir_fd=folder).st_mode):
                        with _closing(os.open(name, _READ, dir_fd=folder)) as file:
                            if _mount_of(file) == mount:
                                yield file


def _mount_of(descriptor: int) -> list[bytes]:
    return _MOUNT.findall(Path(f"/proc/self/fdinfo/{descriptor}").read_bytes())


def _restore(file: int, copy: Path) -> None:
    mode = stat.S_IMODE(os.fstat(file).st_mode)
    if is_read_only := not mode & stat.S_IWUSR:
        os.fchmod(file, mode | stat.S_IWUSR)
    with (
        _closing(os.open(f"/proc/self/fd/{file}", os.O_WRONLY | os.O_TRUNC)) as emptied,
        contextlib.suppress(FileNotFoundError),
        copy.open("rb") as durable,
    ):
        _pour(durable.fileno(), emptied)
    if is_read_only:
        os.fchmod(file, mode)


@contextlib.contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _pour(source: int, destination: int) -> None:
    offset = 0
    while sent := os.sendfile(destination, source, offset, 1 << 30):
        offset += sent


def _same_content(file: int, copy: Path) -> bool:
    if not copy.exists():
        return not os.fstat(file).st_size
    with copy.open("rb") as durable:
        offset = 0
        while (block := os.pread(file, 1 << 20, offset)) == durable.read(1 << 20):
            if not block:
                return True
            offset += len(block)
    return False
