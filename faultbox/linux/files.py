"""Paths as a process with another root folder sees them."""

import os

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
