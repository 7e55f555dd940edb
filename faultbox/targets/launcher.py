"""Starts a program on this machine under a shim."""

import contextlib
import errno
import os
import shutil
import socket
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from faultbox.linux.shim_link import ShimFailure, ShimLink, shim_path
from faultbox.model.errors import FaultboxError, LaunchError, MissingProgramError

# Servers often live here, and an ordinary user's PATH leaves these out.
_SYSTEM_FOLDERS = "/usr/local/sbin:/usr/sbin:/sbin"


def find_program(binary: str, search_path: str | None = None) -> Path:
    if "/" not in binary:
        found = shutil.which(binary, path=search_path) or shutil.which(binary, path=_SYSTEM_FOLDERS)
        if not found:
            raise MissingProgramError(
                f'the program "{binary}" is not on PATH',
                f'Install it, or give its path, such as "./{binary}".',
            )
        binary = found
    path = Path(binary).absolute()
    if not path.is_file():
        what = "is a folder" if path.is_dir() else "does not exist"
        raise MissingProgramError(f"the program {path} {what}", "Build it, or correct the path.")
    if not os.access(path, os.X_OK):
        raise LaunchError(f"the program {path} is not executable", "Run chmod +x on it.")
    return path


def explain_failure(program: Path, failure: ShimFailure) -> LaunchError:
    if failure.attempt != "execute the program":
        return LaunchError(str(failure), "`faultbox doctor` checks this machine.")
    if failure.errno == errno.ENOENT:
        return MissingProgramError(
            f"cannot execute {program}: its interpreter or dynamic loader does not exist",
            "Check a script's #! line, and that it does not end in CRLF.",
        )
    fix = "A script needs a #! line." if failure.errno == errno.ENOEXEC else ""
    return LaunchError(f"cannot execute {program}: {os.strerror(failure.errno)}", fix)


def _inherited_descriptors() -> Iterator[int]:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if descriptor > 2 and os.get_inheritable(descriptor):
                yield descriptor


class LocalShim:
    """A shim process on this machine, with a link to it that is not yet listening."""

    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        on_error: Callable[[FaultboxError], None],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        on_terminal: bool = False,
    ) -> None:
        """With `on_terminal`, it shares our descriptors and our process group."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        standard = None if on_terminal else subprocess.DEVNULL
        with theirs:
            try:
                self._process = subprocess.Popen(
                    [str(shim_path()), "--channel", str(theirs.fileno()), *arguments],
                    cwd=cwd,
                    env=env,
                    stdin=standard,
                    stdout=standard,
                    stderr=standard,
                    pass_fds=[theirs.fileno(), *(_inherited_descriptors() if on_terminal else ())],
                    start_new_session=not on_terminal,
                )
            except (OSError, ValueError) as error:
                ours.close()
                raise LaunchError(f'cannot start "{name}": {error}') from error
        self.link = ShimLink(ours, name, on_error)

    def close(self) -> None:
        """Returns once nothing of the command's tree is left."""
        self.link.close()
        self._process.kill()
        self._process.wait()
