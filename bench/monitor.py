"""What a monitor costs for each of 100,000 log lines, from reading the trace to its check."""

from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from kit.figures import Figure
from kit.running import free_port, run_spec

EVENTS = 100_000
# A monitor that starts late still gets every event, so its work is timed without the writer's.
SPEC = f"""
talker = service("talker", "sh", args = ["-c", "seq {EVENTS}; exec sleep 60"],
                 observe = [observe.stdout(decoder = decoder("regex", pattern = "(?P<n>.+)"))])
clock = mock_service("clock", interface("main", "http", PORT))

def test_monitored():
    assert_eventually(type = "stdout", n = "{EVENTS}", timeout = "20s")
    clock.get(path = "/before")
    seen = [0]

    def count(event, total):
        seen[0] = total + 1
        return total + 1

    monitor("in order", on = match.event(type = "stdout"), state_init = 0, update = count,
            check = lambda event, total: int(event.n) == total)
    sleep("0")
    clock.get(path = "/after")
    assert_eq(seen[0], {EVENTS})
    before, after = events(type = "step_send")
    print("result:", after.timestamp, before.timestamp)
"""


def microseconds_an_event(folder: Path) -> float:
    times = run_spec(folder, SPEC.replace("PORT", str(free_port()))).split()
    after, before = map(datetime.fromisoformat, times)
    return (after - before).total_seconds() * 1e6 / EVENTS


def measure(folder: Path) -> Iterator[Figure]:
    name = f"A monitor, for each of {EVENTS:,} events"
    yield Figure(name, microseconds_an_event(folder), "µs", at_most=30)
