"""The search itself, over a stand-in for runs in which one race goes the other way."""

from types import SimpleNamespace

import msgspec

from faultbox.faults.schedule import ORDER
from faultbox.run.search import shrink


class Job(msgspec.Struct):
    choices: dict


def test_one_unlucky_run_does_not_keep_a_needless_reordering(monkeypatch):
    monkeypatch.setattr(shrink, "discard", lambda result: None)
    unlucky = [[0, 1]]

    def fails(result):
        order = result.choices[ORDER]
        if order in unlucky:
            unlucky.remove(order)
            return False
        return order[1] == 1

    runner = SimpleNamespace(run=lambda job: job, interrupts=SimpleNamespace(received=False))
    budget = SimpleNamespace(spent=lambda runner: "")
    search = shrink.Shrink(runner, Job({ORDER: [1, 1]}), fails, budget)
    assert list(search.steps())[-1] == [(ORDER, 1)]
    assert not unlucky
