"""The ways to have a service."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

from faultbox.model.mocks import Mock


@dataclass(frozen=True)
class Program:
    """A program that Faultbox starts: an absolute path, or a bare name to find on PATH."""

    binary: str


@dataclass(frozen=True)
class Container:
    """A container that Faultbox starts, from `image` or else from the absolute folder `build`."""

    image: str = ""
    build: str = ""
    # From an absolute path or a volume's name to a path inside, which may end in ":ro".
    mounts: Mapping[str, str] = field(default_factory=dict)
    # From a port inside to the one on the host.
    ports: Mapping[int, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Remote:
    """Something running elsewhere."""

    host: str


@dataclass(frozen=True)
class Attached:
    """A process that is already running. All that is given must match."""

    pid: int | None = None
    name: str | None = None
    port: int | None = None
    container: str | None = None

    def __str__(self) -> str:
        given = ((each.name, getattr(self, each.name)) for each in fields(self))
        shown = (f"{name}={value!r}" for name, value in given if value is not None)
        return f"process({', '.join(shown)})".replace("'", '"')


Source = Program | Container | Remote | Attached | Mock
