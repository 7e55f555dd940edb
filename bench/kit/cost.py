"""The time and memory of a whole command, on specs of a given size."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from kit.running import compile_c, free_port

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
    compile_c("write_loop", folder)
    ports = set[int]()
    while len(ports) < services:
        ports.add(free_port())
    spec = [SERVICE.format(n=n, port=port) for n, port in enumerate(ports)]
    spec += [TEST.format(n=n, events=events) for n in range(tests)]
    (folder / "faultbox.star").write_text("".join(spec))
    return cost_of(folder, "test", "--bundle", "run.fb")
