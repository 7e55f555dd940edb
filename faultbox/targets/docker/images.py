"""The image of each service: found, pulled or built once in a run."""

import hashlib
import os
import re
from collections import deque
from collections.abc import Callable

from faultbox.model.errors import LaunchError
from faultbox.model.sources import Container
from faultbox.targets.docker import engine
from faultbox.targets.docker.engine import Details

_LAST_LINES = 15
_COLOURS_AND_CONTROLS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Images:
    def __init__(self, notice: Callable[[str], None]) -> None:
        self._notice = notice
        self._known: dict[tuple[str, str], Details | LaunchError] = {}

    def of(self, source: Container) -> Details:
        key = source.image, source.build
        if key not in self._known:
            try:
                self._known[key] = self._obtain(source)
            except LaunchError as error:
                self._known[key] = error
        known = self._known[key]
        if isinstance(known, LaunchError):
            raise known
        return known

    def _obtain(self, source: Container) -> Details:
        if not source.image:
            self._notice(f"building {source.build}")
            return _build(source.build)
        if image := engine.find_image(source.image):
            return image
        self._notice(f"pulling {source.image}")
        return engine.pull(source.image)


def tag_of(folder: str) -> str:
    """A built image is kept under this name, so that its layers serve the next build."""
    return f"faultbox-build:{hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]}"


def _build(folder: str) -> Details:
    if not os.path.isfile(os.path.join(folder, "Dockerfile")):
        raise LaunchError(f"there is no Dockerfile in {folder}", "Correct build=.")
    tag = tag_of(folder)
    api = engine.client().api
    lines: deque[str] = deque(maxlen=_LAST_LINES)
    built = tag
    try:
        with engine.attempting(f"build {folder}", "Correct its Dockerfile."):
            for progress in api.build(folder, tag=tag, rm=True, forcerm=True, decode=True):
                text = _COLOURS_AND_CONTROLS.sub("", progress.get("stream", ""))
                lines.extend(filter(str.strip, text.splitlines()))
                built = progress.get("aux", {}).get("ID", built)
                if failure := engine.failure_in(progress):
                    raise LaunchError(
                        f"cannot build {folder}: {failure}",
                        "\n  ".join(["The build's last lines:", *lines]),
                    )
            return engine.client().images.get(built).attrs
    except OSError as error:
        raise LaunchError(
            f"cannot build {folder}: {error}", "Make it readable, or name it in .dockerignore."
        ) from error
