"""The clock, entropy and power of a service that Faultbox starts."""

from collections.abc import Callable
from pathlib import Path
from tempfile import mkdtemp

from faultbox.faults import globs
from faultbox.faults.coverage import DURABILITY
from faultbox.linux.control.clock import ServiceClock
from faultbox.linux.control.durability import Durability
from faultbox.linux.control.entropy import SeededEntropy
from faultbox.linux.shim_link import ShimLink
from faultbox.linux.watch import vdso
from faultbox.model.errors import FaultboxError, LaunchError
from faultbox.model.services import Service
from faultbox.targets.base import Surroundings
from faultbox.targets.taps import Tap


class Controls:
    """They last as long as the service's shim."""

    def __init__(
        self,
        service: Service,
        link: ShimLink,
        surroundings: Surroundings,
        data: tuple[str, str],
        on_error: Callable[[FaultboxError], None],
    ) -> None:
        """`data` is the service's root folder, and its data folder below that."""
        self._service = service
        self._link = link
        self._on_error = on_error
        self.clock: ServiceClock | None = None
        self.durability: Durability | None = None
        if service.clock or service.rand:
            _require_patching(service)
        if service.clock:
            self.clock = ServiceClock(service.clock, link, link.processes, on_error)
        if service.seccomp and DURABILITY in surroundings.filters[service.name]:
            (root, folder), store = data, Path(mkdtemp(dir=surroundings.lasting_data))
            self.durability = Durability(link, folder, root, globs.below(folder), store, on_error)

    def taps(self, surroundings: Surroundings) -> list[Tap]:
        """The clock comes first: whichever tap first sees a program start patches its vDSO."""
        name, entropy = self._service.name, None
        if self._service.rand:

            def draw(stream: str, length: int) -> bytes:
                return surroundings.choices.entropy(f"{name} {stream}", length)

            entropy = SeededEntropy(draw, self._link, self._on_error)
        return [tap for tap in (self.clock, entropy, self.durability) if tap]

    def close(self) -> None:
        if self.durability:
            self.durability.close()


def _require_patching(service: Service) -> None:
    try:
        vdso.layout()
    except vdso.UnpatchableError as error:
        raise LaunchError(
            f'clock= and rand= of "{service.name}" need a vDSO that can be patched: {error}',
            "Remove them, and tolerate the leaks with nondeterministic_ok=.",
        ) from error
