"""Syscall rules: which calls, and what happens to them."""

import errno
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from faultbox.model.errors import Location, SpecError, did_you_mean
from faultbox.model.quantities import format_duration
from faultbox.model.services import Interface

ERRNOS: dict[str, int] = {
    name: value for name, value in vars(errno).items() if name.startswith("E")
} | {"EHWPOISON": 133}


@dataclass(frozen=True)
class Deny:
    errno: str
    kind = "deny"

    def __post_init__(self) -> None:
        if self.errno not in ERRNOS:
            raise SpecError(f'"{self.errno}" is not an errno', did_you_mean(self.errno, ERRNOS))

    def __str__(self) -> str:
        return f"deny({self.errno})"


class Delay(msgspec.Struct, frozen=True):
    nanoseconds: int
    kind = "delay"

    def __str__(self) -> str:
        return f"delay({format_duration(self.nanoseconds)})"


class Short(msgspec.Struct, frozen=True):
    """Writes at most `length` bytes, and reports that many."""

    length: int
    kind = "short"

    def __str__(self) -> str:
        return f"short({self.length})"


class Hold(msgspec.Struct, frozen=True):
    """Parks the call until it is released, or the rule is disarmed."""

    kind = "hold"

    def __str__(self) -> str:
        return "hold"


class PowerCut(msgspec.Struct, frozen=True):
    """The power fails just before the call, and the service is started again."""

    kind = "power_cut"

    def __str__(self) -> str:
        return "power_cut"


class Allow(msgspec.Struct, frozen=True):
    """Lets the call through and shields it from the rules armed earlier."""

    kind = "allow"

    def __str__(self) -> str:
        return "allow"


class Record(msgspec.Struct, frozen=True):
    """Makes the call an event and leaves the decision to the other rules."""

    kind = "trace"

    def __str__(self) -> str:
        return "trace"


Action = Deny | Delay | Short | Hold | PowerCut | Allow | Record


class SyscallRule(msgspec.Struct, frozen=True):
    """Build one with `faults.rules.syscall_rule`, which checks that it can fire."""

    # As the spec wrote it: a syscall, a family or an operation.
    keyword: str
    syscalls: tuple[str, ...]
    action: Action
    path: str | None = None
    to: Interface | None = None
    probability: float = 1.0
    nth: int | None = None
    after: int = 0
    label: str = ""
    location: Location | None = None
    # The test has a leaf for each `pattern` of this many matches: whether each of them fires.
    max_fires: int = 0
    pattern: str = ""

    def __str__(self) -> str:
        picks = {"path": self.path, "to": self.to, "pattern": self.pattern or None}
        shown = describe_options(picks, self.probability, self.nth, self.after)
        # A glob from a command line need not be UTF-8.
        return f"{self.keyword}={self.action}{shown}".encode(errors="backslashreplace").decode()


def describe_options(
    picks: Mapping[str, object], probability: float, nth: int | None, after: int
) -> str:
    chance = None if probability == 1 else f"{probability * 100:g}%"
    options = {**picks, "probability": chance, "nth": nth, "after": after or None}
    return "".join(f" {name}={value}" for name, value in options.items() if value is not None)
