"""A bundle as a folder: unpacking into one, and walking one. No link is ever followed."""

import os
import stat
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from faultbox.bundle.archive import CHUNK, Entry, reading
from faultbox.bundle.destination import writing
from faultbox.bundle.members import Member, checked_name, unsafe
from faultbox.model.errors import OutputError

# Whatever else lies in the folder is its owner's, not the bundle's.
_TOP_LEVEL = ("manifest.json", "env.json", "trace.json", "plan.json", "replay.sh")
_TREES = ("spec", "services")


def walk_folder(root: Path) -> Generator[Entry, None, None]:
    with reading(root):
        pending = [name for name in reversed(_TOP_LEVEL + _TREES) if os.path.lexists(root / name)]
        while pending:
            name = checked_name(root, pending.pop())
            status = os.lstat(root / name)
            if stat.S_ISDIR(status.st_mode):
                yield Member(name, 0, 0o755, is_folder=True), iter(())
                pending += sorted((f"{name}/{n}" for n in os.listdir(root / name)), reverse=True)
            elif stat.S_ISREG(status.st_mode):
                yield Member(name, status.st_size, status.st_mode & 0o777), _content(root / name)
            else:
                raise unsafe(root, f"{name!r} is a link or a special file")


def check_free(root: Path, members: Iterable[Member]) -> None:
    for member in members:
        if not member.is_folder and os.path.lexists(root / member.name):
            raise OutputError(
                f"cannot extract into {root}: {member.name} is already there",
                "Choose a new or empty folder.",
            )


def unpack(root: Path, entries: Iterable[Entry]) -> None:
    with writing(root):
        # As private as the bundle itself.
        root.mkdir(0o700, parents=True, exist_ok=True)
    for member, content in entries:
        parts = member.name.split("/")
        folders = parts if member.is_folder else parts[:-1]
        with writing(root / member.name), _descend(root, folders) as folder:
            if not member.is_folder:
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                with open(os.open(parts[-1], flags, 0o600, dir_fd=folder), "wb") as file:
                    file.writelines(content)
                    os.fchmod(file.fileno(), member.mode & 0o775 | 0o400)


@contextmanager
def _descend(root: Path, names: list[str]) -> Iterator[int]:
    """A descriptor of the folder, made if need be, one name at a time."""
    folder = os.open(root, os.O_DIRECTORY)
    try:
        for name in names:
            with suppress(FileExistsError):
                os.mkdir(name, 0o755, dir_fd=folder)
            parent, folder = folder, os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
            os.close(parent)
        yield folder
    finally:
        os.close(folder)


def _content(path: Path) -> Iterator[bytes]:
    with reading(path), open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
        while chunk := file.read(CHUNK):
            yield chunk
