"""Keeps what each file of a data folder last held durably, so that a power cut can be staged."""

import contextlib
import os
import re
import shutil
import stat
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from faultbox.linux.carrier import Carrier, Question
from faultbox.linux.seccomp import Condition
from faultbox.linux.transfers import Transfer
from faultbox.linux.watch.feed import ask_about
from faultbox.model.errors import InjectionError
from faultbox.model.families import FAMILIES

_SYNC_ALL = ("sync", "syncfs")
_REMOVALS = (*FAMILIES["unlink"], *FAMILIES["rename"])
_ON_FILES = (*FAMILIES["fsync"], *FAMILIES["write"], *_REMOVALS)
_FILE_STATE = re.compile(rb"pos:\s*(\d+)\nflags:\s*([0-7]+)")
_RWF_SYNCS, _RWF_APPEND, _RENAME_KEEPS_BOTH = 0x6, 0x10, 0x3
_CURRENT_POSITION = 2**64 - 1


class Durability:
    """A `Claimant`. Copies are kept by inode, which is how they follow renames."""

    conditions = frozenset(map(Condition, (*_ON_FILES, *_SYNC_ALL)))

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
        self.entries = (*map(ask_about, _SYNC_ALL), *(ask_about(name, glob) for name in _ON_FILES))
        self._carrier = carrier
        self._prefix = os.fsencode(folder) + b"/"
        self._root = root
        self._folder = root.rstrip("/") + folder
        self._store = store
        self._on_error = on_error
        self._lock = threading.Lock()
        # The inodes whose copy holds every write that they have had.
        self._clean: set[int] = set()
        store.mkdir(exist_ok=True)

    def before(self, question: Question) -> bool:
        return False

    def claim(self, question: Question) -> Callable[[], None] | None:
        """Not in `before`: a sync that a rule is still delaying has not happened."""
        call = question.call
        is_ours = call.syscall in _ON_FILES and any(p.startswith(self._prefix) for p in call.paths)
        return partial(self._note, question) if is_ours or call.syscall in _SYNC_ALL else None

    def cut_power(self) -> int:
        """Once the service is dead. Returns how many files lost something."""
        changed = 0
        with self._lock:
            for file in self._files(os.O_RDWR):
                copy = self._copy_of(file)
                if not _same_content(file, copy):
                    changed += 1
                    os.ftruncate(file, 0)
                    with contextlib.suppress(FileNotFoundError), copy.open("rb") as durable:
                        _pour(durable.fileno(), file)
        return changed

    def close(self) -> None:
        shutil.rmtree(self._store, ignore_errors=True)

    def _note(self, question: Question) -> None:
        name = question.call.syscall
        try:
            with self._lock:
                if name in _SYNC_ALL:
                    for file in self._files(os.O_RDONLY):
                        self._keep(file)
                elif name in _REMOVALS:
                    self._forget(question)
                else:
                    self._on_descriptor(question)
        except (FileNotFoundError, ProcessLookupError, NotADirectoryError):
            pass  # The caller or its file is gone.
        except OSError as error:
            message = f"what a service has made durable cannot be tracked: {error.strerror}"
            self._on_error(InjectionError(message, "Run as root, with free space in TMPDIR."))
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

    def _forget(self, question: Question) -> None:
        """A freed inode's number is soon given to a new file, which has never been synced."""
        call = question.call
        if call.syscall == "renameat2" and question.args[4] & _RENAME_KEEPS_BOTH:
            return
        # For a rename, this also raises if there is nothing to rename.
        statuses = [os.lstat(self._root + os.fsdecode(path)) for path in call.paths]
        doomed = statuses[-1]
        if doomed.st_nlink == 1 and len({each.st_ino for each in statuses}) == len(statuses):
            self._clean.discard(doomed.st_ino)
            (self._store / str(doomed.st_ino)).unlink()

    def _keep(self, file: int) -> None:
        with self._copy_of(file).open("wb") as copy:
            _pour(file, copy.fileno())
        self._clean.add(os.fstat(file).st_ino)

    def _copy_of(self, file: int) -> Path:
        return self._store / str(os.fstat(file).st_ino)

    def _files(self, flags: int) -> Iterator[int]:
        """Each regular file, opened without following a link."""
        for _, _, names, folder in os.fwalk(self._folder):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    if stat.S_ISREG(os.lstat(name, dir_fd=folder).st_mode):
                        with _closing(os.open(name, flags | os.O_NOFOLLOW, dir_fd=folder)) as file:
                            yield file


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
