"""Runs the branches of parallel() at once, although a Starlark module runs one thing at a time.

Each branch gets a thread and a module of its own, which replays the test's journal up to the call
and then runs live. The test's module waits, and afterwards replays the branches' journals one by
one, which gives it their results and their changes. So each step is taken once.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError

import msgspec

from faultbox.model.live import Live
from faultbox.model.results import Outcome, Verdict
from faultbox.spec.journal import Entry


class BranchDone(Exception):  # noqa: N818 (it unwinds a module that has done its part)
    pass


class Branch(msgspec.Struct):
    position: int
    # Done when the branch is to stop early.
    ended: Future[Verdict]
    at_the_call: threading.Event = msgspec.field(default_factory=threading.Event)
    may_start: threading.Event = msgspec.field(default_factory=threading.Event)
    # Set once it waits for something, or has finished.
    under_way: threading.Event = msgspec.field(default_factory=threading.Event)


def run_branches(
    order: Sequence[int], live: Live, ended: Future[Verdict], run: Callable[[Branch], list[Entry]]
) -> Future[list[Entry]]:
    """The branches' journals, joined in `order`, or the first exception of any."""
    outcome: Future[list[Entry]] = Future()
    stop: Future[Verdict] = Future()
    branches = [Branch(position, stop) for position in order]
    journals: dict[int, list[Entry]] = {}
    errors: list[BaseException] = []

    def halt(_: object = None) -> None:
        with contextlib.suppress(InvalidStateError):
            stop.set_result(ended.result() if ended.done() else Verdict(Outcome.HALTED))

    def work(branch: Branch) -> None:
        try:
            journals[branch.position] = run(branch)
        except BaseException as error:
            errors.append(error)
            halt()
        branch.at_the_call.set()
        branch.may_start.wait()
        branch.under_way.set()
        live.branches_changed(-1)

    def direct() -> None:
        threads = [threading.Thread(target=work, args=[each], daemon=True) for each in branches]
        for thread in threads:
            thread.start()
        for branch in branches:
            branch.at_the_call.wait()
        live.branches_changed(len(branches) - 1)
        for branch in branches:
            branch.may_start.set()
            branch.under_way.wait()
        for thread in threads:
            thread.join()
        live.branches_changed(1)
        with contextlib.suppress(InvalidStateError):
            if errors:
                outcome.set_exception(errors[0])
            else:
                outcome.set_result([entry for position in order for entry in journals[position]])

    ended.add_done_callback(halt)
    outcome.add_done_callback(halt)
    threading.Thread(target=direct, name="parallel", daemon=True).start()
    return outcome
