"""A spec before it is text."""

import os
import re
from pathlib import Path
from typing import Any

import msgspec


class Port(msgspec.Struct, frozen=True):
    number: int
    protocol: str
    published: int | None = None


class Draft(msgspec.Struct):
    """A service. Its tests use the first port."""

    name: str
    keywords: dict[str, Any]
    ports: list[Port]
    depends_on: list[str] = msgspec.field(default_factory=list)

    @property
    def is_tested(self) -> bool:
        return bool(self.ports) and "remote" not in self.keywords


def service_name(text: str) -> str:
    """The nearest name that a spec accepts."""
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", text).lstrip("_.-")[:60] or "app"
    return "test-service" if name == "test" else name


def relative(path: Path, folder: Path) -> str:
    """With a slash or a leading dot, by which a spec tells a path from a name."""
    text = os.path.relpath(os.path.realpath(path.parent) / Path(path.name), folder.resolve())
    return text if text.split("/")[0] in (".", "..") else f"./{text}"
