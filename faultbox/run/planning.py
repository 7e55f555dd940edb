"""Finds each test's leaves without starting anything.

The body is rehearsed against services that answer every step with an empty success. A choice that
the rehearsal does not reach still splits its leaf when the real run meets it.
"""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from faultbox.model.errors import FaultboxError, SpecError
from faultbox.model.events import Event
from faultbox.model.leaves import MOST_LEAVES, Leaf, LeafSplit
from faultbox.model.protocol_rules import Partition, ProtocolFault
from faultbox.model.results import Diagnostic, Outcome, TestEnded, Verdict
from faultbox.model.rules import SyscallRule
from faultbox.model.services import Interface
from faultbox.model.steps import StepResult
from faultbox.model.suite import TestCase
from faultbox.run.picking import Picker
from faultbox.spec import Spec

T = TypeVar("T")
_REHEARSAL_SECONDS = 5.0


class Rehearsal:
    """A `Live` with nothing behind it. It remembers what was armed."""

    is_rehearsal = True

    def __init__(self, leaf: Leaf) -> None:
        self.ended: Future[Verdict] = Future()
        # What ended the body early.
        self.stopped_by: Verdict | None = None
        self.choose = Picker(leaf).choose
        self.armed: list[tuple[str, Sequence[SyscallRule]] | ProtocolFault | Partition] = []

    def step(
        self, interface: Interface, name: str, arguments: Mapping[str, Any]
    ) -> Future[StepResult]:
        bare = interface.protocol == "tcp"
        return _done(StepResult(True, 200 * (interface.protocol == "http"), bare=bare))

    def sleep(self, seconds: float) -> Future[None]:
        return _done(None)

    def arm(self, service: str, rules: Sequence[SyscallRule]) -> int:
        self.armed.append((service, rules))
        return len(self.armed)

    def arm_proxy(self, fault: ProtocolFault | Partition) -> int:
        self.armed.append(fault)
        return len(self.armed)

    def events(self, after_seq: int = 0) -> Iterator[Event]:
        return iter(())

    def recorded_syscalls(self, service: str) -> frozenset[str]:
        return frozenset()

    def start_order(self, point: str, branches: int) -> list[int]:
        return list(range(branches))

    def restart(self, service: str) -> Future[None]:
        return _done(None)

    def crash(self, service: str, lose_unsynced: bool) -> None: ...
    def set_paused(self, service: str, paused: bool) -> None: ...
    def advance_clock(self, service: str, nanoseconds: int) -> None: ...
    def disarm(self, window: int) -> None: ...
    def release(self, service: str) -> None: ...
    def branches_changed(self, by: int) -> None: ...
    def leave_unordered(self, service: str) -> None: ...
    def count_assertion(self) -> None: ...
    def diagnose(self, diagnostic: Diagnostic) -> None: ...


def plan_leaves(spec: Spec) -> list[Leaf]:
    """Every leaf, in order. Also enters them in `Suite.leaves`."""
    suite, room = spec.suite, MOST_LEAVES
    for test in suite.tests:
        if test.name not in suite.leaves:
            whole = Leaf(test.name)
            found = _explore(spec, test, whole, room) if suite.has_choices else [whole]
            suite.leaves[test.name] = tuple(found)
        if (room := room - len(suite.leaves[test.name])) < 0:
            raise too_many_leaves(test)
    return [leaf for test in suite.tests for leaf in suite.leaves[test.name]]


def rehearse(
    spec: Spec, test: TestCase, leaf: Leaf, live: Rehearsal | None = None
) -> tuple[Rehearsal, str]:
    """Also returns why the leaf is pruned, if it is. Raises LeafSplit."""
    live = live or Rehearsal(leaf)
    overdue = threading.Timer(
        _REHEARSAL_SECONDS, live.ended.set_result, [Verdict(Outcome.INCONCLUSIVE)]
    )
    overdue.daemon = True
    overdue.start()
    try:
        with contextlib.closing(spec.evaluate(live, test)) as evaluation:
            # Whatever goes wrong may be due to the made-up answers.
            with contextlib.suppress(FaultboxError):
                try:
                    evaluation.call(test.body)
                except TestEnded as end:
                    live.stopped_by = end.verdict
            with contextlib.suppress(FaultboxError):
                try:
                    evaluation.check_assumptions(test)
                except TestEnded as end:
                    return live, end.verdict.reason * (end.verdict.outcome is Outcome.HALTED)
    finally:
        overdue.cancel()
    return live, ""


def too_many_leaves(test: TestCase) -> SpecError:
    return SpecError(
        f"with {test.name}, the plan has more than {MOST_LEAVES} leaves",
        "Use fewer choices, options, max_fires= or interleavings=.",
        location=test.location,
    )


def _explore(spec: Spec, test: TestCase, leaf: Leaf, room: int) -> list[Leaf]:
    """Siblings share the room equally, so that a huge plan is refused on its first path."""
    try:
        return [Leaf(leaf.test, leaf.picks, rehearse(spec, test, leaf)[1])]
    except LeafSplit as split:
        children = leaf.children(split.choice, split.labels)
    if len(children) > room:
        raise too_many_leaves(test)
    return [
        each for child in children for each in _explore(spec, test, child, room // len(children))
    ]


def _done(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future
