"""How repeatable a spec promises to be, and what can break that promise."""

from enum import StrEnum
from typing import Literal

import msgspec

from faultbox.model.errors import Location, SpecError, did_you_mean


class Category(StrEnum):
    CLOCK = "clock"
    RAND = "rand"
    DNS = "dns"
    NETWORK = "network-unmediated"
    FILES = "fs-unmediated"

    @classmethod
    def named(cls, name: str) -> "Category":
        if name not in tuple(cls):
            raise SpecError(f'"{name}" is not a leak category', did_you_mean(name, cls))
        return cls(name)


class Contract(msgspec.Struct, frozen=True):
    level: Literal["L0", "L1"] = "L1"
    strict: bool = True
    allow: tuple[Category, ...] = ()
    # Whether the user asked for it. Only then is it enforced in full.
    declared: bool = False
    location: Location | None = None


class Telemetry(msgspec.Struct):
    """Over a service's whole life in one test."""

    wall_clock_reads: int = 0
    monotonic_clock_reads: int = 0
    entropy_draws: int = 0
