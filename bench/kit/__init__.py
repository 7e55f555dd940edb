"""What the benchmarks share. Each figure is a ratio within one round, and rounds alternate."""

import contextlib
import os
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tabulate import tabulate

ROUNDS = int(os.environ.get("ROUNDS", "7"))


@dataclass(frozen=True)
class Goal:
    measured: str
    against: str
    at_most: float | None = None
    at_least: float | None = None


def compare(cases: Mapping[str, Callable[[], float]], unit: str, goals: Sequence[Goal]) -> None:
    rounds = [{name: case() for name, case in cases.items()} for _ in range(ROUNDS)]
    rows = []
    for goal in goals:
        ratio = statistics.median(each[goal.measured] / each[goal.against] for each in rounds)
        mine, theirs = (
            statistics.median(each[name] for each in rounds)
            for name in (goal.measured, goal.against)
        )
        met = (goal.at_least or 0) <= ratio <= (goal.at_most or ratio)
        wanted = f"<= {goal.at_most:.2f}" if goal.at_most else f">= {goal.at_least:.2f}"
        verdict = "met" if met else "MISSED"
        rows.append((goal.measured, mine, goal.against, theirs, ratio, wanted, verdict))
    headers = ("case", unit, "against", unit, "ratio", "goal", "")
    print(tabulate(rows, headers, floatfmt=",.2f"), end="\n\n")


def compile_c(name: str, folder: Path) -> Path:
    source, program = Path(__file__).with_name(f"{name}.c"), folder / name
    subprocess.run(
        ["cc", "-O2", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE", "-o", program, source],
        check=True,
    )
    return program


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def run_spec(folder: Path, spec: str) -> str:
    """Runs a spec that must pass, and returns the line that it printed after "result:"."""
    (folder / "faultbox.star").write_text(spec)
    command = [sys.executable, "-m", "faultbox", "test", "--no-bundle"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stderr.partition("result:")[2].splitlines()[0].strip()


@contextlib.contextmanager
def serving(command: Sequence[object], port: int, cwd: Path | None = None) -> Iterator[None]:
    quiet = subprocess.DEVNULL
    words = [str(word) for word in command]
    with subprocess.Popen(words, cwd=cwd, stdout=quiet, start_new_session=True) as server:
        try:
            await_port(port)
            yield
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def await_port(port: int) -> None:
    for _ in range(2000):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.01)
    sys.exit(f"nothing came up on port {port}")
