"""What a spec says about a service."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import msgspec

from faultbox.model.callback import Callback
from faultbox.model.determinism import Category
from faultbox.model.errors import Location
from faultbox.model.sources import Attached, Remote, Source

DATA_DIR_VARIABLE = "FAULTBOX_DATA_DIR"
DATA_DIR_PLACEHOLDER = "${" + DATA_DIR_VARIABLE + "}"
# The name under which a test's own steps appear in its trace.
TEST_DRIVER = "test"

# In nanoseconds, a year short of where a signed word ends.
LATEST_TIME = 2**63 - 366 * 86400 * 10**9
PROXY_HOST = "127.0.0.1"

Stream = Literal["stdout", "stderr"]


class Interface(msgspec.Struct, frozen=True):
    service: str
    name: str
    protocol: str
    port: int
    host: str = "localhost"
    # A container's port on the host, where that is another than `port`.
    published: int | None = None
    # With PROXY_HOST, an address that leads here through the proxy; 0 for none.
    proxy_port: int = 0

    @property
    def variable(self) -> str:
        """The start of the names of its environment variables."""
        return re.sub(r"[^A-Z0-9]", "_", f"FAULTBOX_{self}".upper())

    @property
    def outer_port(self) -> int:
        return self.published or self.port

    @property
    def address(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.outer_port}"

    def __str__(self) -> str:
        return f"{self.service}.{self.name}"


class Healthcheck(msgspec.Struct, frozen=True):
    """`target` is "host:port" for tcp, a URL with its scheme for http, and empty for ready."""

    kind: Literal["tcp", "http", "ready"] = "ready"
    target: str = ""
    timeout: float = 10.0


class Observer(msgspec.Struct, frozen=True):
    """Turns the lines of one output stream into events."""

    stream: Stream
    decoder: Literal["raw", "json", "logfmt", "regex"] = "raw"
    pattern: str = ""


class Operation(msgspec.Struct, frozen=True):
    """A name for some syscalls on some files, usable as a keyword of `fault`."""

    syscalls: tuple[str, ...]
    path: str | None = None


class ClockSetting(msgspec.Struct, frozen=True):
    # Since 1970. Without it, the clock starts at the real time plus the offset.
    start_ns: int | None = None
    offset_ns: int = 0
    frozen: bool = False


class Service(msgspec.Struct, frozen=True):
    name: str
    source: Source
    # The folder of the file that declares the service; relative paths start here.
    folder: Path
    location: Location | None = None
    interfaces: tuple[Interface, ...] = ()
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = msgspec.field(default_factory=dict)
    # Absolute, or starting with the data folder's placeholder.
    cwd: str = "."
    user: str | None = None
    depends_on: tuple[str, ...] = ()
    healthcheck: Healthcheck = Healthcheck()
    observe: tuple[Observer, ...] = ()
    ops: Mapping[str, Operation] = msgspec.field(default_factory=dict)
    seccomp: bool = True
    # Syscall or family names to put in the filter from the start.
    syscalls: tuple[str, ...] = ()
    # Globs, relative to `folder`, of further files that the bundle must hold.
    files: tuple[str, ...] = ()
    # Absolute folders in which a program may write.
    volumes: tuple[str, ...] = ()
    nondeterministic_ok: tuple[Category, ...] = ()
    clock: ClockSetting | None = None
    # "seeded", or empty for the kernel's own entropy.
    rand: str = ""
    reuse: bool = False
    # Runs after each start, and `reset` before each later test of a reused service.
    seed: Callback | None = None
    reset: Callback | None = None

    @property
    def outlives_test(self) -> bool:
        return self.reuse or isinstance(self.source, Attached | Remote)
