"""A process that resets the proxy's connections if Faultbox freezes (see shim/watchdog.c)."""

from faultbox.model.errors import FaultboxError, InjectionError
from faultbox.targets.launcher import LocalShim


class Watchdog:
    def __init__(self) -> None:
        self.problem: FaultboxError | None = None

    def __enter__(self) -> "Watchdog":
        self._shim = LocalShim("watchdog", ["--watchdog"], self._barked)
        self._shim.link.listen()
        self._shim.link.keep_alive()
        return self

    def __exit__(self, *_: object) -> None:
        self._shim.close()

    def _barked(self, error: FaultboxError) -> None:
        self.problem = InjectionError(
            "Faultbox stood still for over a second, so its proxied connections were reset",
            "Run it again, on a machine that is less busy.",
        )
