"""A test's kept events as the page draws them, and the one to look at first."""

from collections import Counter
from datetime import datetime
from typing import Any

from faultbox.bundle.trace_json import TraceEvent
from faultbox.model.results import Outcome
from faultbox.model.services import TEST_DRIVER
from faultbox.report.html.thinning import KeptEvents, kind_of


def clipped(text: str, longest: int | None) -> str:
    if longest is None or len(text) <= longest:
        return text
    return f"{text[:longest]}… ({len(text) - longest:,} more characters in the bundle)"


def focus(kept: KeptEvents, outcome: str, reason: str) -> tuple[TraceEvent, str] | None:
    """The event nearest to the cause of a verdict, and why it was picked."""
    leaks = [event for event in kept.essential if kind_of(event) == "leak"]
    if outcome == Outcome.STRICT_DETERMINISM_VIOLATION and leaks:
        for leak in leaks:
            if reason.startswith(f'{leak.fields.get("category")}: "{leak.service}"'):
                return leak, "A leak that failed the test"
        return leaks[0], "The first leak"
    candidates = [
        (kept.last.get("crash"), "A service exited"),
        (kept.last.get("injected"), "The last injected fault"),
        (next(iter(kept.unanswered()), None), "A step that got no answer"),
        (kept.last.get("step_failed"), "The last step that failed"),
        (kept.last.get("step"), "The last step"),
        (max(kept.last.values(), key=lambda event: event.seq, default=None), "The last event"),
    ]
    return next(((event, why) for event, why in candidates if event), None)


def timeline(
    kept: KeptEvents, outcome: str, reason: str, summary: bool, longest: int | None
) -> dict[str, Any]:
    picked = focus(kept, outcome, reason)
    units = [] if summary else kept.sampled()
    chosen = [*kept.essential, *kept.unanswered(), *(event for unit in units for event in unit)]
    by_seq = {event.seq: event for event in (*chosen, *(picked[:1] if picked else ()))}
    events = [by_seq[seq] for seq in sorted(by_seq)]
    requests = {unit[1].seq: unit[0].seq for unit in units if len(unit) == 2}
    services = dict.fromkeys(event.service for event in events)
    lanes = sorted(services, key=lambda name: name != TEST_DRIVER)
    lane_numbers = {name: number for number, name in enumerate(lanes)}
    times = [datetime.fromisoformat(event.timestamp).timestamp() for event in events]
    start = min(times, default=0)
    return {
        "lanes": lanes,
        # In the order that `decodeEvent` in events.js reads.
        "events": [
            [
                event.seq,
                round((time - start) * 1e6),
                lane_numbers[event.service],
                kind_of(event),
                event.type,
                {name: clipped(value, longest) for name, value in event.fields.items()},
                [event.vector_clock.get(lane, 0) for lane in lanes],
                requests.get(event.seq, 0),
            ]
            for event, time in zip(events, times, strict=True)
        ],
        "total": kept.seen.total(),
        "left_out": dict(kept.seen - Counter(map(kind_of, events))),
        "focus": picked and {"seq": picked[0].seq, "why": picked[1]},
    }
