"""A service's files: their paths below its own root folder, and their removal."""

import contextlib
import os
import shutil
from pathlib import Path

_MOST_LINKS = 40


def real_path(root: str, path: str) -> str:
    """Resolves links without leaving `root`. What does not exist is kept as it is spelled."""
    resolved, links = "", 0
    pending = path.split("/")[::-1]
    while pending:
        name = pending.pop()
        if name in ("", ".", ".."):
            resolved = resolved.rpartition("/")[0] if name == ".." else resolved
            continue
        try:
            # The links in /proc depend on who is looking.
            target = "" if resolved == "/proc" else os.readlink(f"{root}{resolved}/{name}")
        except OSError:
            target = ""
        if not target or (links := links + 1) > _MOST_LINKS:
            resolved += f"/{name}"
            continue
        pending += target.split("/")[::-1]
        resolved = "" if target.startswith("/") else resolved
    return resolved or "/"


def remove_tree(folder: str | Path) -> None:
    """As much as can be removed, also of folders that were made read-only. Follows no link."""
    shutil.rmtree(folder, ignore_errors=True)
    # Modes do not stop root, for whom a folder that is swapped for a link would be a danger.
    if os.geteuid() and os.path.lexists(folder):
        _make_writable(os.fspath(folder))
        shutil.rmtree(folder, ignore_errors=True)


def _make_writable(top: str) -> None:
    pending = [top]
    while pending:
        if os.path.isdir(path := pending.pop()) and not os.path.islink(path):
            with contextlib.suppress(OSError):
                os.chmod(path, 0o700)
                pending += [os.path.join(path, name) for name in os.listdir(path)]
