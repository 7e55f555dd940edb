"""A run as a log that ShiViz draws: one execution a test, one host a service."""

import json
from collections.abc import Iterable, Iterator

from faultbox.model.events import Event
from faultbox.trace.lanes import one_line

# ShiViz takes a file's first line as the parser, and its second as the executions' delimiter.
_PARSER = r"(?<host>\S+) (?<clock>\{.*\})\n(?<event>.*)"
_DELIMITER = "^=== (?<trace>.*) ===$"


def shiviz_lines(tests: Iterable[tuple[str, Iterable[Event]]]) -> Iterator[str]:
    """Needs all of a test's events: ShiViz refuses a host whose clock skips a tick."""
    yield _PARSER
    yield _DELIMITER
    for name, events in tests:
        yield f"=== {one_line(name)} ==="
        for event in events:
            clock = json.dumps(event.vector_clock, ensure_ascii=False, sort_keys=True)
            fields = (f"{key}={value}" for key, value in event.fields.items() if value)
            yield f"{event.service} {clock}"
            yield one_line(" ".join((event.event_type, *fields)))
