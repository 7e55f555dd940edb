"""A thousand tests, and a million events."""

from collections.abc import Iterator
from pathlib import Path

from kit.cost import cost_of, cost_of_run
from kit.figures import Baseline, Figure


def measure(folder: Path) -> Iterator[Figure]:
    hundred, thousand = (cost_of_run(folder, tests=count).seconds for count in (100, 1000))
    yield Figure("1,000 tests", thousand, "s", Baseline("100 tests", hundred), at_most=12)
    tenth, million = (cost_of_run(folder, events=count) for count in (100_000, 1_000_000))
    fewer = Baseline("100,000 events", tenth.seconds)
    yield Figure("1,000,000 events", million.seconds, "s", fewer, at_most=12)
    yield Figure("Its peak memory, bundle included", million.megabytes, "MB", at_most=200)
    inspection = cost_of(folder, "inspect", "run.fb")
    yield Figure("`inspect` on that bundle", inspection.megabytes, "MB", at_most=100)
