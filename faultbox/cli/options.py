"""Checks the flags that affect a verdict."""

from collections.abc import Sequence

from faultbox.faults.choices import new_seed
from faultbox.model.determinism import Category, Contract
from faultbox.model.errors import SpecError, UsageError
from faultbox.model.results import RunOptions

_SEEDS = range(2**64)


def allowed_categories(values: Sequence[str]) -> tuple[Category, ...]:
    names = (name.strip() for value in values for name in value.split(","))
    try:
        return tuple(dict.fromkeys(map(Category.named, names)))
    except SpecError as error:
        raise UsageError(f"--allow: {error.message}", error.suggestion) from None


def check_against(contract: Contract, options: RunOptions) -> None:
    if contract.level == "L0" and (options.strict_determinism or options.allow):
        flag = "--strict-determinism" if options.strict_determinism else "--allow"
        raise UsageError(
            f'{flag} has no effect at level "L0", which detects no leaks',
            'Run without the flag, or declare determinism(level="L1").',
            location=contract.location,
        )


def checked_seed(seed: int | None) -> int:
    if seed is not None and seed not in _SEEDS:
        raise UsageError(f"--seed {seed} is out of range", f"Give one from 0 to {_SEEDS[-1]}.")
    return new_seed() if seed is None else seed


def checked_runs(verify_determinism: int | None) -> int:
    if verify_determinism is not None and verify_determinism < 2:
        raise UsageError(
            f"--verify-determinism {verify_determinism} leaves nothing to compare",
            "Give 2 or more runs.",
        )
    return verify_determinism or 1
