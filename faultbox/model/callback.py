"""How Python names a function of the spec."""

import msgspec


class Callback(msgspec.Struct, frozen=True):
    """Its number is the same in every evaluation of that spec."""

    number: int
