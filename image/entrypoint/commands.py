"""The commands that only the image has."""

import os
import shutil
import signal
from pathlib import Path

from faultbox.bundle.destination import writing
from faultbox.model.errors import UsageError

SHIM = Path("/usr/local/bin/faultbox-shim")
_LONGEST_IDLE = 365 * 24 * 3600


def copy_shim(folder: str) -> int:
    """Copy faultbox-shim to a shared volume, from which another container can start it.

    Args:
        folder: Where the volume is mounted.

    Example:
        faultbox copy-shim /faultbox
    """
    if not os.path.isdir(folder):
        raise UsageError(f'"{folder}" is not a folder', "Mount the shared volume there.")
    copy = Path(folder, SHIM.name)
    # Renamed into place, because a service may be running the last copy.
    partial = copy.with_name(f".{copy.name}.{os.uname().nodename}.{os.getpid()}")
    with writing(copy):
        try:
            shutil.copy(SHIM, partial)
            partial.replace(copy)
        finally:
            partial.unlink(missing_ok=True)
    return 0


def idle(*, seconds: int | None = None) -> int:
    """Keep the container alive until SIGTERM or SIGINT, so that commands can be run in it.

    Args:
        seconds: End after this long, even without a signal.

    Example:
        faultbox idle --seconds 3600
    """
    if seconds is not None and not 0 <= seconds <= _LONGEST_IDLE:
        raise UsageError(f"--seconds {seconds} is out of range", f"Give 0 to {_LONGEST_IDLE}.")
    endings = {signal.SIGTERM, signal.SIGINT}
    signal.pthread_sigmask(signal.SIG_BLOCK, endings)
    print("Waiting. Run Faultbox here with docker exec or kubectl exec.", flush=True)
    if seconds is None:
        signal.sigwait(endings)
    else:
        signal.sigtimedwait(endings, seconds)
    return 0
