"""What the proxy leaves of Redis's throughput, with and without pipelining."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from kit.figures import Baseline, Figure
from kit.running import free_port, run_spec, serving

REQUESTS = {1: 50_000, 16: 500_000}
SERVER = ["--bind", "127.0.0.1", "--save", "", "--port"]
# Runs the command that it is sent. As a service's child, that command is redirected.
RUNNER = """
import socket, subprocess, sys
with socket.create_server(("127.0.0.1", int(sys.argv[1]))) as listener:
    while True:
        with listener.accept()[0] as peer:
            if words := peer.makefile().readline().split():
                peer.sendall(subprocess.check_output(words).replace(b"\\n", b" ") + b"\\n")
"""
SPEC = """
determinism(level = "L0")
cache = service("cache", "redis-server", interface("main", "redis", {port}), args = {server!r})
runner = service("runner", {python!r}, interface("main", "tcp", {runner}),
                 args = ["runner.py", {runner}])

def measure():
    return runner.send(data = {command!r}, timeout = "5m")

def test_throughput():
    # Shows that the client really goes through the proxy.
    ping = lambda: runner.send(data = "redis-cli -p {port} PING")
    assert_eq(fault(cache.main, response(value = "proxied"), run = ping), "proxied")
    print("result:", {measure})
"""
UNMATCHED = 'fault(cache.main, error(key = "other:*"), run = measure)'
# A glob without plain text is tried on each command.
UNMATCHED_EACH = 'fault(cache.main, error(key = "?"), run = measure)'


def benchmark(port: int, depth: int) -> str:
    return f"redis-benchmark -p {port} -c 50 -P {depth} -n {REQUESTS[depth]} -t set,get --csv"


def rate(csv: str) -> float:
    """Over SET and GET together."""
    rates = [float(row.split('","')[1]) for row in csv.split()[1:]]
    return len(rates) / sum(1 / each for each in rates)


def direct(folder: Path, depth: int) -> float:
    port = free_port()
    with serving(["redis-server", *SERVER, port], port, folder):
        return rate(subprocess.check_output(benchmark(port, depth).split(), text=True))


def proxied(folder: Path, depth: int, measure: str) -> float:
    port = free_port()
    spec = SPEC.format(
        port=port,
        server=[*SERVER, port],
        python=sys.executable,
        runner=free_port(),
        command=benchmark(port, depth),
        measure=measure,
    )
    return rate(run_spec(folder, spec))


def measure(folder: Path) -> Iterator[Figure]:
    (folder / "runner.py").write_text(RUNNER)
    for depth, name in ((1, "Redis, proxied"), (16, "Redis in pipelines of 16, proxied")):
        alone = Baseline("direct", direct(folder, depth))
        yield Figure(name, proxied(folder, depth, "measure()"), "/s", alone, at_least=0.4)
        name += ", a rule that does not match"
        yield Figure(name, proxied(folder, depth, UNMATCHED), "/s", alone, at_least=0.2)
    slower = proxied(folder, depth, UNMATCHED_EACH)
    yield Figure("The same, a rule that is tried on each command", slower, "/s", alone)
