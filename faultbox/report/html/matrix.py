"""Finds the grid in names of the form test_matrix_<scenario>_<fault>, where cells are not given."""

from collections.abc import Iterable

_PREFIX = "test_matrix_"


def cells_by_name(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Empty unless there is exactly one way to read the names as a grid."""
    tails = [name.removeprefix(_PREFIX) for name in names if name.startswith(_PREFIX)]
    if all(tail.count("_") == 1 for tail in tails):
        grids = [[(tail.partition("_")[0], tail.partition("_")[2]) for tail in tails]]
    else:
        cuts = (at for at, letter in enumerate(tails[0]) if letter == "_")
        grids = [grid for at in cuts if (grid := _full_grid(tails, at))]
    if len(grids) != 1:
        return {}
    return {f"{_PREFIX}{scenario}_{fault}": (scenario, fault) for scenario, fault in grids[0]}


def _full_grid(tails: list[str], cut: int) -> list[tuple[str, str]]:
    """The grid that has the first name, cut there, in a corner; if it has exactly these names."""
    start, end = tails[0][: cut + 1], tails[0][cut:]
    scenarios = [tail.removesuffix(end) for tail in tails if tail.endswith(end)]
    faults = [tail.removeprefix(start) for tail in tails if tail.startswith(start)]
    if len(scenarios) * len(faults) != len(tails):
        return []
    grid = [(scenario, fault) for scenario in scenarios for fault in faults]
    return grid if {"_".join(cell) for cell in grid} == set(tails) else []
