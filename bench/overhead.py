"""What Faultbox itself takes: to start, for each test, and for a million events."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from kit import ROUNDS, compile_c, free_port
from tabulate import tabulate

SERVICE = """
s{n} = service("s{n}", "./write_loop", interface("main", "tcp", {port}),
    args = ["{port}", "{n}.log"])
"""
TEST = """
def test_{n}():
    fault_start(s0, write = deny("EIO"))
    assert_eq(s0.send(data = "{events}", timeout = "30s").split()[1], "{events}")
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def cost_of(folder: Path, *words: str) -> Cost:
    began, quiet = time.monotonic(), subprocess.DEVNULL
    command = [sys.executable, "-m", "faultbox", *words]
    with subprocess.Popen(command, cwd=folder, stdout=quiet, stderr=subprocess.PIPE) as process:
        assert process.stderr
        said = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(said.decode())
    return Cost(time.monotonic() - began, usage.ru_maxrss / 1024)


def cost_of_run(folder: Path, services: int = 1, tests: int = 1, events: int = 1) -> Cost:
    ports = set[int]()
    while len(ports) < services:
        ports.add(free_port())
    spec = [SERVICE.format(n=n, port=port) for n, port in enumerate(ports)]
    spec += [TEST.format(n=n, events=events) for n in range(tests)]
    (folder / "faultbox.star").write_text("".join(spec))
    return cost_of(folder, "test", "--bundle", "run.fb")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        compile_c("write_loop", folder)
        sizes = {"one": {}, "10 tests": {"tests": 10}, "100 tests": {"tests": 100}}
        sizes |= {"3 services": {"services": 3}, "30 services": {"services": 30}}
        rounds = [
            {"help": cost_of(folder, "--help")}
            | {case: cost_of_run(folder, **size) for case, size in sizes.items()}
            for _ in range(ROUNDS)
        ]
        tenth, million = (cost_of_run(folder, events=count) for count in (100_000, 1_000_000))
        inspection = cost_of(folder, "inspect", "run.fb")
    took = {case: statistics.median(each[case].seconds for each in rounds) for case in rounds[0]}
    rows = [
        ("--help, s", took["help"], 0.2),
        ("one test from start to bundle, s", took["one"], 0.6),
        ("each further test, ms", (took["100 tests"] - took["10 tests"]) / 90 * 1000, 50),
        ("peak with a million events, MB", million.megabytes, 200),
        ("inspect on that bundle, MB", inspection.megabytes, 100),
        ("time for ten times the events", million.seconds / tenth.seconds, 12),
        ("time for ten times the tests", took["100 tests"] / took["10 tests"], 12),
        ("time for ten times the services", took["30 services"] / took["3 services"], 12),
    ]
    judged = [(*row, "met" if row[1] <= row[2] else "MISSED") for row in rows]
    print(tabulate(judged, ("measure", "value", "at most", ""), floatfmt=".2f"), end="\n\n")


if __name__ == "__main__":
    main()
