"""What a folder and a container both offer a replay."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import msgspec

from faultbox.capsule.checkout import Checkout
from faultbox.model.errors import LaunchError

# The folder that holds a capsule's bundle, as the command sees it.
CAPSULE_VARIABLE = "FAULTBOX_CAPSULE"
# Seconds from SIGTERM to SIGKILL, in which a command can remove containers of its own.
GRACE = 5.0
_BASH_OR_SH = 'command -v bash >/dev/null && exec bash -c "$1"; exec /bin/sh -c "$1"'


class Job(msgspec.Struct, frozen=True):
    command: str
    seconds: int
    # Gets stdout and stderr as one stream, on another thread.
    on_output: Callable[[bytes], None]
    bundle: Path | None = None

    @property
    def argv(self) -> list[str]:
        return ["/bin/sh", "-c", _BASH_OR_SH, "sh", self.command]

    def timed_out(self) -> LaunchError:
        return LaunchError(
            f"the command was stopped after {self.seconds} s",
            "If it needs longer, raise cost.max_wall_time_sec in the manifest.",
        )


class Place(Protocol):
    """Names are relative to the top of the copy."""

    def copy(self, checkout: Checkout, names: Sequence[str]) -> None: ...

    def delete(self, names: Sequence[str]) -> None: ...

    def read(self, name: str) -> bytes | None: ...

    def run(self, job: Job) -> int:
        """The exit code, as a shell reports it."""

    def shell(self, command: Sequence[str]) -> int:
        """On our terminal."""

    def close(self) -> None:
        """Ends every process, and keeps the files."""

    def destroy(self) -> None: ...
