"""Errors that are the user's to fix. Each prints as one message, without a traceback."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum


class Code(StrEnum):
    """Stable names for errors and diagnostics; scripts match on them."""

    USAGE = "USAGE"
    SPEC_SYNTAX = "SPEC_SYNTAX"
    SPEC_LOAD_FAILED = "SPEC_LOAD_FAILED"
    SPEC_LINT = "SPEC_LINT"
    PARTLY_CHECKED = "PARTLY_CHECKED"
    BUNDLE_INVALID = "BUNDLE_INVALID"
    CAPSULE_INVALID = "CAPSULE_INVALID"
    OUTPUT_FAILED = "OUTPUT_FAILED"
    LAUNCH_FAILED = "LAUNCH_FAILED"
    HEALTHCHECK_TIMEOUT = "HEALTHCHECK_TIMEOUT"
    INJECTION_FAILED = "INJECTION_FAILED"
    DOCKER_UNAVAILABLE = "DOCKER_UNAVAILABLE"
    ATTACH_FAILED = "ATTACH_FAILED"
    SERVICE_CRASHED = "SERVICE_CRASHED"
    FAULT_NOT_FIRED = "FAULT_NOT_FIRED"
    EXPLORED = "EXPLORED"
    RULE_BYPASSED = "RULE_BYPASSED"
    VACUOUS_ASSERTION = "VACUOUS_ASSERTION"
    TEST_NO_ASSERTIONS = "TEST_NO_ASSERTIONS"
    NO_POSITIVE_CONTROL = "NO_POSITIVE_CONTROL"
    DETERMINISM_LEAK = "DETERMINISM_LEAK"
    DETECTION_INCOMPLETE = "DETECTION_INCOMPLETE"
    NOT_REPEATABLE = "NOT_REPEATABLE"


# Not a Struct, which --help would have to import.
@dataclass(frozen=True)
class Location:
    """A line of a spec. `file` is relative to the root spec's folder."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class FaultboxError(Exception):
    """`message` names the cause and `suggestion` the fix."""

    code = Code.USAGE

    def __init__(
        self,
        message: str,
        suggestion: str = "",
        *,
        location: Location | None = None,
        code: Code | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.suggestion = suggestion
        self.location = location
        if code is not None:
            self.code = code

    def __str__(self) -> str:
        where = f"{self.location}: " if self.location else ""
        fix = f"\n{self.suggestion}" if self.suggestion else ""
        return f"{where}{self.message}{fix}"


class UsageError(FaultboxError):
    """The command line asks for something that cannot be done."""


class SpecError(FaultboxError):
    """The spec is wrong, or raised an error while it ran."""

    code = Code.SPEC_LOAD_FAILED


class BundleError(FaultboxError):
    """A bundle cannot be read."""

    code = Code.BUNDLE_INVALID


class OutputError(FaultboxError):
    """A result cannot be written."""

    code = Code.OUTPUT_FAILED


class LaunchError(FaultboxError):
    """A service did not become ready."""

    code = Code.LAUNCH_FAILED


class MissingProgramError(LaunchError):
    """A service's program is not on this machine."""


class InjectionError(FaultboxError):
    """Faultbox lost its hold on a service, so no verdict about it can be trusted."""

    code = Code.INJECTION_FAILED


def did_you_mean(word: str, valid: Iterable[str]) -> str:
    """A suggestion with the nearest valid name, or with all of them when they are few."""
    import difflib

    by_folded = {name.lower(): name for name in valid}
    few = len(by_folded) <= 12
    nearest = difflib.get_close_matches(word.lower(), by_folded, n=1, cutoff=0.6 if few else 0.0)
    if nearest:
        return f'Did you mean "{by_folded[nearest[0]]}"?'
    return f"Valid names: {', '.join(sorted(by_folded.values()))}." if by_folded else ""
