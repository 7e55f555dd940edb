"""What a spec reads from outside. Each thing is read once, so every test sees the same."""

import codecs
import os
import stat
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from faultbox.model.errors import SpecError

MEGABYTE = 1 << 20


def normalised(path: Path) -> Path:
    return Path(os.path.abspath(path))


class Inputs:
    def __init__(
        self,
        getenv: Callable[[str], str | None],
        relocate: Callable[[Path], Path],
        origin: Callable[[Path], Path],
    ) -> None:
        self.files: dict[Path, bytes] = {}
        self.variables: dict[str, str | None] = {}
        # Decoding a large file is slow, but it is no endless loop.
        self.seconds_decoding = 0.0
        self._getenv = getenv
        self.relocate = relocate
        self._origin = origin
        self._decoded: dict[tuple[Path, Callable[[str], Any]], Any] = {}

    def getenv(self, name: str) -> str | None:
        if name not in self.variables:
            self.variables[name] = self._getenv(name)
        return self.variables[name]

    def find(self, folder: Path, written: str) -> Path:
        """The file that a spec in `folder` means."""
        if "\0" in written:
            raise SpecError("a path cannot hold a NUL character")
        if "://" in written:
            raise SpecError(f'"{written}" is not a local file', "Download it and give its path.")
        return self.relocate(normalised(folder / written))

    def find_live(self, folder: Path, written: str) -> Path:
        """For what a replay uses in place. A bundle's copy serves only if the original is gone."""
        path = normalised(self._origin(folder) / written)
        return path if os.path.exists(path) else self.relocate(path)

    def read(self, path: Path, shown: str, limit: int) -> bytes:
        if path not in self.files:
            self.files[path] = _read(path, shown, limit)
        return self.files[path]

    def decoded(self, path: Path, shown: str, limit: int, decode: Callable[[str], Any]) -> Any:
        if (path, decode) not in self._decoded:
            started = time.thread_time()
            self._decoded[path, decode] = decode(as_text(self.read(path, shown, limit)))
            self.seconds_decoding += time.thread_time() - started
        return self._decoded[path, decode]


def _read(path: Path, shown: str, limit: int) -> bytes:
    try:
        # Opening a pipe would block.
        if not stat.S_ISREG(path.stat().st_mode):
            raise SpecError(f'cannot read "{shown}": it is not a regular file')
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise SpecError(
            f'cannot read "{shown}": {error.strerror}', "Check the path and its permissions."
        ) from None
    if len(content) > limit:
        raise SpecError(
            f'"{shown}" is larger than the limit of {limit // MEGABYTE} MiB', "Split it up."
        )
    return content


def as_text(content: bytes) -> str:
    """Without a byte-order mark, and with plain newlines. Raises UnicodeDecodeError."""
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")
