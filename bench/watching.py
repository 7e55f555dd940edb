"""Redis's throughput while it is watched for leaks, and under a rule too, against running alone."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from kit.figures import Baseline, Figure
from kit.running import await_port, free_port, serving

REQUESTS = 100_000
SPEC = """
determinism(level = "L1", allow = ["clock"])
redis = service("redis", "redis-server", interface("main", "redis", {port}),
                args = ["--port", "{port}", "--save", ""])

def test_watched():
    {arming}
    print("ready")
    for _ in range(50):
        sleep("500ms")
        if redis.get(key = "done").data["value"]:
            break
    assert_eventually(type = "unmediated_io", category = "clock", why = "allowed")
"""


def requests_a_second(port: int) -> float:
    command = ["redis-benchmark", "-p", str(port), "-n", str(REQUESTS), "-t", "set", "--csv"]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return float(table.splitlines()[-1].split(",")[1].strip('"'))


def native(folder: Path) -> float:
    port = free_port()
    with serving(["redis-server", "--port", port, "--save", ""], port, folder):
        return requests_a_second(port)


def watched(folder: Path, arming: str = "pass") -> float:
    port = free_port()
    (folder / "faultbox.star").write_text(SPEC.format(port=port, arming=arming))
    command = [sys.executable, "-m", "faultbox", "test", "--no-bundle"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as faultbox:
        assert faultbox.stderr
        for line in faultbox.stderr:
            if line.startswith("note:"):
                print(line, end="")
            if "ready" in line:
                break
        await_port(port)
        rate = requests_a_second(port)
        subprocess.run(["redis-cli", "-p", str(port), "set", "done", "1"], capture_output=True)
        said = faultbox.stderr.read()
    if faultbox.returncode:
        sys.exit(said)
    return rate


def measure(folder: Path) -> Iterator[Figure]:
    alone = Baseline("native", native(folder))
    yield Figure("Redis, watched at L1", watched(folder), "/s", alone, at_least=0.85)
    rate = watched(folder, 'fault_start(redis, write = deny("EIO", path = "*.aof"))')
    yield Figure("Redis, also a `write` rule that never matches", rate, "/s", alone, at_least=0.4)
