"""The files of a `build=` folder that Docker would be sent."""

from collections.abc import Iterable
from pathlib import Path


def context_entries(folder: Path, never: Iterable[str]) -> list[Path]:
    """Its files and folders, the Dockerfile first. `never` are globs of names. Raises OSError."""
    from docker.utils.build import exclude_paths

    rules = folder / ".dockerignore"
    text = rules.read_text("utf-8-sig", errors="replace") if rules.is_file() else ""
    patterns = [line.strip() for line in text.splitlines() if not line.startswith("#")]
    patterns += [f"**/{name}{below}" for name in never for below in ("", "/**")]
    names = exclude_paths(str(folder), list(filter(None, patterns)))
    first = ("Dockerfile", ".dockerignore")
    return [folder / name for name in sorted(names, key=lambda name: (name not in first, name))]
