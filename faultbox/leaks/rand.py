"""Draws of the kernel's entropy."""

from faultbox.leaks.detector import Finding, Scope, outside_the_test
from faultbox.leaks.sites import go_callers, go_package
from faultbox.model.observations import EntropyDraw, Observation

# These draw for their protocols. The rest of the library, such as crypto/rsa, draws for its caller.
_DRAW_FOR_THEMSELVES = ("crypto/tls", "net", "net/http")


def detect(observation: Observation, scope: Scope) -> Finding | None:
    draw = observation.activity
    if not isinstance(draw, EntropyDraw):
        return None
    by_libc = "libc" if draw.by_allocator else ""
    controlled = "controlled" if scope.service.rand else ""
    harmless = controlled or outside_the_test(observation) or by_libc or _by_go_library(observation)
    return Finding(draw.device or "getrandom", harmless, enforced_by_default=not draw.device)


def _by_go_library(observation: Observation) -> str:
    for frame in go_callers(observation.frames):
        if not frame.in_go_library:
            break
        if go_package(frame) in _DRAW_FOR_THEMSELVES:
            return "go-library"
    return ""
