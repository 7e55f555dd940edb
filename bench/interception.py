"""What one intercepted write costs the service, beside strace and a bare listener."""

import socket
import sys
from collections.abc import Iterator
from pathlib import Path

from kit.figures import Baseline, Figure
from kit.running import compile_c, free_port, run_spec, serving

CALLS = 30_000
SPEC = """
loop = service("loop", "./write_loop", interface("main", "tcp", {port}),
               args = ["{port}", "data.log"], syscalls = ["write"])

def test_cost():
    print("result:", fault(loop, {rule}, run = lambda: loop.send(data = "{calls}")))
"""


def microseconds(answer: str, denied: float) -> float:
    nanoseconds, failed = map(int, answer.split())
    if abs(failed / CALLS - denied) > 0.02:
        sys.exit(f"{failed} of {CALLS} calls failed, not {denied:.0%}")
    return nanoseconds / 1000


def under_faultbox(folder: Path, rule: str, denied: float, preamble: str = "") -> float:
    spec = preamble + SPEC.format(port=free_port(), rule=rule, calls=CALLS)
    return microseconds(run_spec(folder, spec), denied)


def under(folder: Path, wrapper: list[object], denied: float) -> float:
    port = free_port()
    with (
        serving([*wrapper, folder / "write_loop", port, folder / "data.log"], port),
        socket.create_connection(("127.0.0.1", port)) as connection,
    ):
        connection.sendall(b"%d\n" % CALLS)
        return microseconds(connection.recv(64).decode(), denied)


def under_strace(folder: Path, file: str, denied: float) -> float:
    strace = ["strace", "-f", "--seccomp-bpf", "-o", folder / "strace.out", "-P", folder / file]
    return under(folder, [*strace, "-e", "trace=write", "-e", "inject=write:error=EIO"], denied)


def measure(folder: Path) -> Iterator[Figure]:
    compile_c("write_loop", folder)
    bare_notify = compile_c("bare_notify", folder)
    bare = Baseline("bare loop", under(folder, [bare_notify], 0))
    cost = under_faultbox(folder, 'mkdir = deny("EIO")', 0)
    yield Figure("A filtered write, no rule on it", cost, "µs", bare, at_most=1.2)
    cost = under_faultbox(folder, 'mkdir = deny("EIO")', 0, 'determinism(level = "L0")')
    yield Figure("The same at L0, with no leak detection", cost, "µs", bare)

    name = "A write under a `path=` rule that does not match"
    cost = under_faultbox(folder, 'write = deny("EIO", path = "other.log")', 0)
    yield Figure(name, cost, "µs", bare, at_most=2)
    strace = Baseline("strace", under_strace(folder, "other.log", 0))
    yield Figure(name, cost, "µs", strace, at_most=1 / 3)
    floor = under(folder, [bare_notify, "-p"], 0)
    yield Figure("The bare loop, also reading the path", floor, "µs", strace)

    cost = under_faultbox(folder, 'write = deny("EIO", path = "data.log")', 1)
    strace = Baseline("strace", under_strace(folder, "data.log", 1))
    yield Figure("A write denied and recorded", cost, "µs", strace, at_most=0.5)
    cost = under_faultbox(folder, 'write = deny("EIO", probability = "50%")', 0.5)
    yield Figure("A write decided in Python", cost, "µs", strace, at_most=2)
