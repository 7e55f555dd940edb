"""The one source of chance."""

import os
from hashlib import blake2b, shake_256

from faultbox.model.results import Choices

_RANGE = 2**64
# Points without choices, whose presence in a record changes how it is read.
# Rules that always fire ask the record too, so that each firing can be taken back.
EVERY_FIRING = "every firing"
# So do partitions and the patterns of `max_fires`. Records without it know nothing of those.
EVERY_FAULT = "every fault"
# Past the record's end no rule fires. Implies EVERY_FIRING and UNSHUFFLED.
CLOSED = "closed"
# Past the record's end, pending events keep their simplest order.
UNSHUFFLED = "unshuffled"
# Followed by a rule in its text form, which is armed beside the test's own.
INJECT = "inject "


def new_seed() -> int:
    return int.from_bytes(os.urandom(4)) >> 1


def derive_seed(seed: int, name: str) -> int:
    return _draw(seed, name, 0) >> 33


class ChoiceRecord:
    """Each choice depends only on the seed, the point's name and the occurrence.

    So points never disturb each other, however threads interleave. An earlier run's choices,
    where there are any, take precedence over the seed.
    """

    def __init__(self, seed: int, recorded: Choices | None = None) -> None:
        self.seed = seed
        self._recorded = recorded = recorded or {}
        self._entropy_draws: dict[str, int] = {}
        self._closed = CLOSED in recorded
        self._unshuffled = self._closed or UNSHUFFLED in recorded
        self.decides_every_firing = self._closed or EVERY_FIRING in recorded
        self.injected = [point[len(INJECT) :] for point in recorded if point.startswith(INJECT)]
        marks = [EVERY_FIRING, EVERY_FAULT, CLOSED, UNSHUFFLED]
        marks += (INJECT + rule for rule in self.injected)
        self.made: Choices = {mark: [] for mark in marks if mark in recorded}

    def chance(self, point: str, probability: float) -> bool:
        choice = self.expected(point)
        if choice is None:
            choice = int(not self._closed and self._draw(point) < probability * _RANGE)
        self.note(point, choice)
        return bool(choice)

    def keeps(self, point: str) -> bool:
        """Whether a fault that the test itself has fixed takes place. Only a shrink says no."""
        return EVERY_FAULT not in self._recorded or self.chance(point, 1)

    def pick(self, point: str, options: int) -> int:
        choice = self.expected(point)
        if choice is None:
            choice = 0 if self._unshuffled else self._draw(point) % options
        choice = max(0, min(choice, options - 1))
        self.note(point, choice)
        return choice

    def entropy(self, stream: str, length: int) -> bytes:
        """Not recorded: the seed alone gives it again."""
        occurrence = self._entropy_draws[stream] = self._entropy_draws.get(stream, -1) + 1
        return shake_256(os.fsencode(f"{self.seed}\0{stream}\0{occurrence}")).digest(length)

    def expected(self, point: str) -> int | None:
        """What the earlier run had at this point's next occurrence."""
        recorded, occurrence = self._recorded.get(point, ()), len(self.made.get(point, ()))
        return recorded[occurrence] if occurrence < len(recorded) else None

    def note(self, point: str, value: int) -> None:
        self.made.setdefault(point, []).append(value)

    def _draw(self, point: str) -> int:
        return _draw(self.seed, point, len(self.made.get(point, ())))


def _draw(seed: int, point: str, occurrence: int) -> int:
    text = f"{seed}\0{point}\0{occurrence}"
    return int.from_bytes(blake2b(os.fsencode(text), digest_size=8).digest())
