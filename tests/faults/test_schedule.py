"""The gate of --explore, against a record."""

import asyncio

from faultbox.faults.choices import UNSHUFFLED, ChoiceRecord
from faultbox.faults.schedule import EVENT, Gate


def released(arrivals, recorded):
    """Two branches, each with one event. Returns their order, and the record of that."""

    async def run():
        order, choices = asyncio.Queue(), ChoiceRecord(1, recorded)
        gate = Gate(asyncio.get_running_loop(), choices, lambda _, what: order.put_nowait(what))
        gate.branches_changed(1)
        for what in arrivals:
            gate.hold("db", what, lambda: None)
        return [await asyncio.wait_for(order.get(), 20) for _ in arrivals], choices.made

    return asyncio.run(run())


def test_a_replay_releases_the_same_events_however_they_arrive():
    order, record = released(["read", "write"], {UNSHUFFLED: []})
    assert order == ["write", "read"]
    assert released(["write", "read"], record) == (order, record)


def test_positions_decide_when_the_record_names_no_events_or_other_ones():
    _, record = released(["read", "write"], {UNSHUFFLED: []})
    assert released(["open", "close"], record)[0] == ["close", "open"]
    del record[EVENT]
    assert released(["write", "read"], record)[0] == ["read", "write"]
