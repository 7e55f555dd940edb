"""Reads of the wall clock."""

from faultbox.leaks.detector import Finding, Scope, outside_the_test
from faultbox.leaks.sites import go_callers, go_package
from faultbox.model.observations import ClockRead, Frame, Observation

# What lies between a caller of time.Now and the clock.
_PLUMBING = ("time", "runtime", "syscall", "internal/runtime")


def detect(observation: Observation, scope: Scope) -> Finding | None:
    read = observation.activity
    if not isinstance(read, ClockRead):
        return None
    controlled = "controlled" if scope.service.clock else ""
    harmless = controlled or outside_the_test(observation) or _by_go_library(observation)
    return Finding("the wall clock", harmless, not read.through_vdso and not scope.vdso_hidden)


def _by_go_library(observation: Observation) -> str:
    frames = go_callers(observation.frames)
    caller = next((frame for frame in frames if not _is_plumbing(frame)), None)
    # With no caller, the runtime's own reads have several frames; a stack that broke off has one.
    own = caller.in_go_library if caller else len(frames) > 1
    return "go-library" if own else ""


def _is_plumbing(frame: Frame) -> bool:
    return frame.in_go_library and go_package(frame).startswith(_PLUMBING)
