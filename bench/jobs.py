"""How much sooner --jobs 2 finishes tests that mostly wait. Start-up and the bundle count."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from kit.figures import Baseline, Figure
from kit.running import free_port

SPEC = """
cache = service("cache", "redis-server", interface("main", "redis", {port}),
                args = ["--port", "{port}", "--bind", "127.0.0.1", "--save", ""])

def test_waits():
    key = choose("key", ["a", "b", "c", "d", "e", "f", "g", "h"])
    assert_true(cache.set(key = key, value = "1").ok)
    sleep("2s")
    assert_eq(cache.get(key = key).data, {{"value": "1"}})
"""


def seconds(folder: Path, jobs: int) -> float:
    command = [sys.executable, "-m", "faultbox", "test", f"--jobs={jobs}", "--bundle=run.fb"]
    began = time.monotonic()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.monotonic() - began


def measure(folder: Path) -> Iterator[Figure]:
    (folder / "faultbox.star").write_text(SPEC.format(port=free_port()))
    side_by_side = Baseline("`--jobs 2`", seconds(folder, 2))
    name = "Tests that mostly wait, `--jobs 1`"
    yield Figure(name, seconds(folder, 1), "s", side_by_side, at_least=1.7)
