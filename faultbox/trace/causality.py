"""The order of events by their vector clocks, which holds whatever the timing was."""

from faultbox.model.events import Event


def happens_before(earlier: Event, later: Event) -> bool:
    ticks = earlier.vector_clock.get(earlier.service, 0)
    return earlier.seq < later.seq and ticks <= later.vector_clock.get(earlier.service, 0)


def happens_after(later: Event, earlier: Event) -> bool:
    return happens_before(earlier, later)


def concurrent(one: Event, other: Event) -> bool:
    return one.seq != other.seq and not (happens_before(one, other) or happens_before(other, one))
