"""Walks a .fb file from start to end, trusting nothing in it."""

import os
import tarfile
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from faultbox.bundle import limits
from faultbox.bundle.compression import CorruptStreamError, decompressed, detect
from faultbox.bundle.members import Member, checked_name, too_large, unsafe
from faultbox.model.errors import BundleError

# A member, and its content in chunks, which is only valid until the walk moves on.
Entry = tuple[Member, Iterator[bytes]]

CHUNK = 1 << 16
_HEADER_BYTES = 1 << 14
_MOST_PADDING = 16 * limits.MIB


def walk_archive(path: Path) -> Generator[Entry, None, None]:
    if os.path.exists(path) and not os.path.isfile(path):
        raise BundleError(f"{path} is not a regular file", "Save the bundle to a file first.")
    with reading(path), path.open("rb") as file:
        start = file.peek(4)
        if not start:
            raise BundleError(f"{path} is empty", "Copy the bundle again.")
        compression = detect(start)
        if compression is None:
            raise foreign(path, "it is neither a gzip nor a zstd archive")
        stream = _TarStream(path, decompressed(file, compression))
        try:
            archive = tarfile.TarFile(fileobj=cast(IO[bytes], stream))
        except tarfile.ReadError:
            stream.drain()
            raise foreign(path, "it holds no tar archive") from None
        while header := archive.next():
            member = _member(path, header)
            yield member, _content(stream, member.size)
            # tarfile would keep every header that it has seen.
            archive.members.clear()  # type: ignore[attr-defined]
            archive.pax_headers = {}
            stream.seek(archive.offset)
            stream.header_budget = _HEADER_BYTES
        # tarfile takes a missing or garbled header for the end of the archive.
        if not stream.drain():
            raise tarfile.ReadError("a member's header is garbled")
        if stream.tell() < archive.offset + 2 * tarfile.BLOCKSIZE:
            raise EOFError


def foreign(path: Path, why: str) -> BundleError:
    return BundleError(
        f"{path} is not a Faultbox bundle: {why}",
        "Name a .fb file that `faultbox test` wrote, or a folder that one was extracted into.",
    )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise BundleError(f"{path} does not exist", "Check the bundle's path.") from error
    except EOFError as error:
        raise BundleError(f"{path} is cut short", "Copy the whole bundle again.") from error
    except (CorruptStreamError, tarfile.TarError, ValueError, IndexError) as error:
        raise BundleError(f"{path} is damaged: {error}", "Copy the bundle again.") from error
    except OSError as error:
        raise BundleError(f"cannot read {error.filename or path}: {error.strerror}") from error


class _TarStream:
    """The decompressed bytes, forwards only. tarfile sees it as a file, and reads headers."""

    def __init__(self, path: Path, chunks: Iterator[bytes]) -> None:
        self.header_budget = _HEADER_BYTES
        self.path = path
        self._chunks = chunks
        self._pending = memoryview(b"")
        self._position = 0

    def take(self, most: int) -> bytes:
        """Up to `most` bytes, and none only at the end."""
        if not self._pending:
            self._pending = memoryview(next(self._chunks, b""))
        taken, self._pending = self._pending[:most], self._pending[most:]
        self._position += len(taken)
        if self._position > limits.UNPACKED_BYTES:
            raise too_large(self.path)
        return bytes(taken)

    def read(self, size: int) -> bytes:
        self.header_budget -= size
        if size < 0 or self.header_budget < 0:
            raise unsafe(self.path, "a member's header is too large")
        data = b""
        while len(data) < size and (more := self.take(size - len(data))):
            data += more
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        gap = position - self._position
        if gap < 0:
            raise tarfile.ReadError("members overlap")
        for _ in _content(self, gap):
            pass

    def drain(self) -> bool:
        """Reads on to the checksum at the end. True if there was only padding."""
        only_padding, end = True, self._position + _MOST_PADDING
        while chunk := self.take(CHUNK):
            if self._position > end:
                return False
            only_padding = only_padding and not chunk.strip(b"\0")
        return only_padding


def _content(stream: _TarStream, size: int) -> Iterator[bytes]:
    while size:
        with reading(stream.path):
            chunk = stream.take(min(size, CHUNK))
            if not chunk:
                raise EOFError
        size -= len(chunk)
        yield chunk


def _member(path: Path, header: tarfile.TarInfo) -> Member:
    name = checked_name(path, header.name)
    if header.isdir():
        return Member(name, 0, 0o755, is_folder=True)
    if not header.isreg() or header.issparse() or header.size < 0 or name == ".":
        raise unsafe(path, f"{name!r} is a link or a special file")
    return Member(name, header.size, header.mode & 0o777)
