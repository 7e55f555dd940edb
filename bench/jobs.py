"""How much sooner --jobs 2 finishes tests that mostly wait. Start-up and the bundle count."""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from kit import Goal, compare, free_port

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


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "faultbox.star").write_text(SPEC.format(port=free_port()))
        cases = {f"--jobs {jobs}": partial(seconds, folder, jobs) for jobs in (1, 2)}
        compare(cases, "s", [Goal("--jobs 1", "--jobs 2", at_least=1.7)])


if __name__ == "__main__":
    main()
