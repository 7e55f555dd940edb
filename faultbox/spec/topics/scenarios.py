"""Which cells a fault matrix has. scenarios.star makes a test of each."""

from itertools import product
from typing import Any

from faultbox.model.errors import SpecError, did_you_mean
from faultbox.spec.calls import Builtin, Call, holds
from faultbox.spec.topics.fault_assumptions import Assumption, assumptions_in


def _check_faults(call: Call) -> None:
    assumptions_in("fault_scenario", call.args)


def _matrix_cells(call: Call) -> list[tuple[int, int, int | None]]:
    """For each cell: the position of its scenario, of its fault, and of its override if any."""
    scenarios, given_faults, overrides_kind, overrides, exclude = call.args
    faults = assumptions_in("fault_matrix", given_faults)
    if not scenarios or not faults:
        raise SpecError("fault_matrix() needs one or more scenarios= and one or more faults=")
    if overrides_kind not in ("dict", "NoneType"):
        raise SpecError("fault_matrix(): overrides= must be a dict with (scenario, fault) keys")
    excluded = {_cell("exclude", key, scenarios, faults) for key in exclude}
    overridden: dict[tuple[int, int], int] = {}
    for position, key in enumerate(overrides):
        row, column = cell = _cell("overrides", key, scenarios, faults)
        if cell in excluded or cell in overridden:
            raise SpecError(
                f"fault_matrix(): the override of ({scenarios[row]}, {faults[column].name}) would "
                f"never be used: that cell is {'excluded' if cell in excluded else 'named twice'}"
            )
        overridden[cell] = position
    every = product(range(len(scenarios)), range(len(faults)))
    cells = [(*cell, overridden.get(cell)) for cell in every if cell not in excluded]
    if not cells:
        raise SpecError("fault_matrix(): exclude= leaves no cell to run")
    if only := call.context.only_test:
        # One cell for each expectation, whose use must be noted, and the test's own.
        others = {cell[2]: cell for cell in cells}.values()
        own = [cell for cell in cells if (scenarios[cell[0]], faults[cell[1]].name) == only.cell]
        return [*own, *(c for c in others if c not in own)]
    return cells


def _cell(
    keyword: str, key: Any, scenarios: list[str], faults: list[Assumption]
) -> tuple[int, int]:
    if not isinstance(key, list) or len(key) != 2:
        raise SpecError(
            f"fault_matrix(): {keyword}= names cells as (scenario, fault), not as {key!r}"
        )
    scenario, fault = key
    names = [each.name for each in faults]
    if holds(fault, Assumption) and fault.value in faults:
        fault = fault.value.name
    for wanted, among, listed in ((scenario, scenarios, "scenarios"), (fault, names, "faults")):
        if wanted not in among:
            raise SpecError(
                f"fault_matrix(): {keyword}= names no cell: {wanted!r} is not in {listed}=",
                did_you_mean(wanted, among)
                if isinstance(wanted, str)
                else f"The {listed} are {', '.join(among)}.",
            )
    return scenarios.index(scenario), names.index(fault)


BUILTINS: dict[str, Builtin] = {"_check_faults": _check_faults, "_matrix_cells": _matrix_cells}
