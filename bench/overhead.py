"""What Faultbox itself takes to start, and for each test of a trivial C service at L1."""

from collections.abc import Iterator
from pathlib import Path

from kit.cost import cost_of, cost_of_run
from kit.figures import Baseline, Figure


def measure(folder: Path) -> Iterator[Figure]:
    yield Figure("`faultbox --help`", cost_of(folder, "--help").seconds, "s", at_most=0.2)
    yield Figure("One test, from start to bundle", cost_of_run(folder).seconds, "s", at_most=0.6)
    ten, hundred = (cost_of_run(folder, tests=count).seconds for count in (10, 100))
    yield Figure("Each further test", (hundred - ten) / 90 * 1000, "ms", at_most=50)
    yield Figure("100 tests", hundred, "s", Baseline("10 tests", ten), at_most=12)
    three, thirty = (cost_of_run(folder, services=count).seconds for count in (3, 30))
    yield Figure("30 services", thirty, "s", Baseline("3 services", three), at_most=12)
