"""What a wall-clock read costs under an offset, against a native one."""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from kit import Goal, compare, compile_c, run_spec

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


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        program = compile_c("clock_loop", Path(name))
        cases, goals = {}, []
        for call in ("clock_gettime", "gettimeofday"):
            cases[f"native {call}"] = partial(native, program, call)
            cases[f"{call} under an offset"] = partial(under_an_offset, program, call)
            goals.append(Goal(f"{call} under an offset", f"native {call}", at_most=2))
        compare(cases, "ns", goals)


if __name__ == "__main__":
    main()
