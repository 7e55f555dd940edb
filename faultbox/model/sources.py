"""The ways to have a service."""

from collections.abc import Mapping

import msgspec

from faultbox.model.mocks import Mock


class Program(msgspec.Struct, frozen=True):
    """A program that Faultbox starts: an absolute path, or a bare name to find on PATH."""

    binary: str


class Container(msgspec.Struct, frozen=True):
    """A container that Faultbox starts, from `image` or else from the absolute folder `build`."""

    image: str = ""
    build: str = ""
    # From an absolute path or a volume's name to a path inside, which may end in ":ro".
    mounts: Mapping[str, str] = msgspec.field(default_factory=dict)
    # From a port inside to the one on the host.
    ports: Mapping[int, int] = msgspec.field(default_factory=dict)


class Remote(msgspec.Struct, frozen=True):
    """Something running elsewhere."""

    host: str


class Attached(msgspec.Struct, frozen=True):
    """A process that is already running. All that is given must match."""

    pid: int | None = None
    name: str | None = None
    port: int | None = None
    container: str | None = None

    def __str__(self) -> str:
        given = msgspec.structs.asdict(self).items()
        shown = (f"{name}={value!r}" for name, value in given if value is not None)
        return f"process({', '.join(shown)})".replace("'", '"')


Source = Program | Container | Remote | Attached | Mock
