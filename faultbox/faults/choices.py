"""The one source of chance."""

import os
from hashlib import blake2b

from faultbox.model.results import Choices

_RANGE = 2**64


def new_seed() -> int:
    return int.from_bytes(os.urandom(4)) >> 1


class ChoiceRecord:
    """Each choice depends only on the seed, the point's name and the occurrence.

    So points never disturb each other, however threads interleave. An earlier run's choices,
    where there are any, take precedence over the seed.
    """

    def __init__(self, seed: int, recorded: Choices | None = None) -> None:
        self.seed = seed
        self.made: Choices = {}
        self._recorded = recorded or {}

    def chance(self, point: str, probability: float) -> bool:
        made = self.made.setdefault(point, [])
        occurrence = len(made)
        recorded = self._recorded.get(point, ())
        if occurrence < len(recorded):
            choice = recorded[occurrence]
        else:
            choice = int(self._draw(point, occurrence) < probability * _RANGE)
        made.append(choice)
        return bool(choice)

    def _draw(self, point: str, occurrence: int) -> int:
        text = f"{self.seed}\0{point}\0{occurrence}"
        return int.from_bytes(blake2b(os.fsencode(text), digest_size=8).digest())
