"""Whether a rule fires on something that it has just matched. Syscalls and messages share this."""

from typing import Protocol

from faultbox.faults.choices import ChoiceRecord
from faultbox.model.errors import SpecError


class Trigger(Protocol):
    @property
    def probability(self) -> float: ...

    @property
    def nth(self) -> int | None: ...

    @property
    def after(self) -> int: ...


def fires(rule: Trigger, matched: int, choices: ChoiceRecord, point: str) -> bool:
    """`matched` counts this match too."""
    if matched <= rule.after or rule.nth not in (None, matched):
        return False
    certain = rule.probability == 1 and not choices.decides_every_firing
    return certain or choices.chance(point, rule.probability)


def could_have_fired(rule: Trigger, matched: int) -> bool:
    return matched >= (rule.nth or rule.after + 1)


def check_counts(nth: int | None, after: int) -> None:
    if nth is not None and nth < 1:
        raise SpecError(f"nth={nth} can never fire", "The first call is nth=1.")
    if after < 0:
        raise SpecError(f"after={after} is negative")
    if nth is not None and after:
        raise SpecError("nth= picks one call and after= all later ones", "Give only one of them.")
