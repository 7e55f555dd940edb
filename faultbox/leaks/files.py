"""Changes to files outside the service's own folders."""

import os

from faultbox.leaks.detector import Finding, Scope
from faultbox.linux.files import real_path
from faultbox.model.observations import FileChange, Observation
from faultbox.model.places import is_inside

_ALWAYS_OPEN = ("/dev", "/proc")


def detect(observation: Observation, scope: Scope) -> Finding | None:
    change = observation.activity
    if not isinstance(change, FileChange):
        return None
    root = scope.territory.root
    folder, name = os.path.split(change.path.rstrip("/"))
    # Opening follows a last link. Removing, renaming and creating one do not.
    follows = observation.syscall.startswith(("open", "creat", "truncate"))
    path = real_path(root, change.path) if follows else os.path.join(real_path(root, folder), name)
    if any(is_inside(path, own) for own in (*scope.territory.folders, *_ALWAYS_OPEN)):
        return None
    readable = os.fsencode(path).decode(errors="backslashreplace")
    return Finding(scope.places.stable_name(readable), enforced_by_default=False)
