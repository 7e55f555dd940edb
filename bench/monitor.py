"""What a monitor costs for each of 100,000 log lines, from reading the trace to its check."""

import statistics
import tempfile
from datetime import datetime
from pathlib import Path

from kit import ROUNDS, free_port, run_spec

EVENTS = 100_000
GOAL_MICROSECONDS = 30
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


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        cost = statistics.median(microseconds_an_event(Path(name)) for _ in range(ROUNDS))
    verdict = "met" if cost <= GOAL_MICROSECONDS else "MISSED"
    print(f"monitor: {cost:.1f} µs an event, goal <= {GOAL_MICROSECONDS}: {verdict}")


if __name__ == "__main__":
    main()
