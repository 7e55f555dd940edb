"""What one intercepted write costs the service, beside strace and a bare listener."""

import socket
import sys
import tempfile
from functools import partial
from pathlib import Path

from kit import Goal, compare, compile_c, free_port, run_spec, serving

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


def under_faultbox(folder: Path, rule: str, denied: float) -> float:
    spec = SPEC.format(port=free_port(), rule=rule, calls=CALLS)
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


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        compile_c("write_loop", folder)
        faultbox = partial(under_faultbox, folder)
        cases = {
            "bare C loop": partial(under, folder, [compile_c("bare_notify", folder)], 0),
            "no rule on the call": partial(faultbox, 'mkdir = deny("EIO")', 0),
            "strace, let through": partial(under_strace, folder, "other.log", 0),
            "let through": partial(faultbox, 'write = deny("EIO", path = "other.log")', 0),
            "denied and recorded": partial(faultbox, 'write = deny("EIO", path = "data.log")', 1),
            "strace, denied": partial(under_strace, folder, "data.log", 1),
            "decided in Python": partial(faultbox, 'write = deny("EIO", probability = "50%")', 0.5),
        }
        goals = [
            Goal("no rule on the call", "bare C loop", at_most=1.2),
            Goal("let through", "bare C loop", at_most=2),
            Goal("let through", "strace, let through", at_most=1 / 3),
            Goal("denied and recorded", "strace, denied", at_most=0.5),
            Goal("decided in Python", "strace, denied", at_most=2),
        ]
        compare(cases, "µs a call", goals)


if __name__ == "__main__":
    main()
