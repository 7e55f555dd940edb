"""Whether a rule fires on something that it has just matched. Syscalls and messages share this."""

from typing import Protocol

from faultbox.faults.choices import ChoiceRecord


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
    return rule.probability == 1 or choices.chance(point, rule.probability)


def could_have_fired(rule: Trigger, matched: int) -> bool:
    return matched >= (rule.nth or rule.after + 1)
