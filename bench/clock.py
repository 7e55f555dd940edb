"""What a wall-clock read costs under an offset, against a native one."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from kit.figures import Baseline, Figure
from kit.running import compile_c, run_spec

SPEC = """
loop = service("loop", "{program}", args = ["{call}", "stay"], clock = clock(offset = "24h"),
               observe = [observe.stdout()])

def test_read():
    assert_eventually(type = "stdout", timeout = "20s")
    print("result:", events(type = "stdout")[0].line)
"""


def native(program: Path, call: str) -> float:
    return float(subprocess.check_output([program, call]).split()[0])


def under_an_offset(program: Path, call: str) -> float:
    cost, seen = run_spec(program.parent, SPEC.format(program=program, call=call)).split()
    if int(seen) < time.time() + 23 * 3600:
        sys.exit("the program did not see the offset")
    return float(cost)


def measure(folder: Path) -> Iterator[Figure]:
    program = compile_c("clock_loop", folder)
    for call in ("clock_gettime", "gettimeofday", "time"):
        alone = Baseline("native", native(program, call))
        cost = under_an_offset(program, call)
        yield Figure(f"`{call}` under an offset", cost, "ns", alone, at_most=2)
