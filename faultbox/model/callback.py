"""How Python names a function of the spec."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Callback:
    """Its number is the same in every evaluation of that spec."""

    number: int
