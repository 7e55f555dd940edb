"""Judges a test's properties and monitors whenever its body waits, and decides when it ends."""

import time
from concurrent.futures import Future
from itertools import takewhile

from faultbox.model.errors import Code
from faultbox.model.events import Event
from faultbox.model.results import Assertion, Diagnostic, Outcome, TestEnded, Verdict
from faultbox.spec.calls import Context
from faultbox.spec.judging import Judging
from faultbox.spec.topics.claims import MOMENTS, Moments, Monitor, Property
from faultbox.spec.topics.event_values import BATCH, pack
from faultbox.spec.topics.history import POLL_SECONDS, history_of

QUIET_SECONDS = 1.0
# The fields that read the same in every run.
_STEADY_FIELDS = ("syscall", "op", "decision", "category", "action", "method", "status_code")


class Watch:
    def __init__(self, context: Context) -> None:
        # The top-level monitors that nothing has claimed.
        self.everywhere: list[Monitor] = []
        self.in_body = False
        self._context = context
        self._claims: list[Monitor | Property] = []
        self._moments: Moments = {name: [] for name in MOMENTS}
        self._began_ns = 0
        self._finished: Future[None] = Future()
        # The point up to which this round judges.
        self._limit = 0
        self._news_at = self._next_look = 0.0
        self._current: Monitor | Property | None = None
        # The earliest violation of this round, so that the verdict does not depend on batches.
        self._violation: Verdict | None = None
        self._is_terminated = False

    @property
    def is_active(self) -> bool:
        return self.in_body and bool(self._claims)

    def begin_body(self) -> None:
        self.in_body, self._began_ns = True, time.time_ns()
        for monitor in self.everywhere:
            self.add(monitor)

    def add(self, claim: Monitor | Property) -> None:
        if claim in self._claims or self._context.is_rehearsal:
            return
        assert self._context.live
        history = history_of(self._context)
        if isinstance(claim, Monitor):
            history.matching(claim.on)
        else:
            claim.registered_at = history.refresh()
            if claim.start == "body_start":
                before = takewhile(lambda event: event.time_ns <= self._began_ns, history.events)
                self._moments["body_start"] = [sum(1 for _ in before)]
        if isinstance(claim, Property) and claim.kind == "terminate_when":
            self._claims.insert(0, claim)  # What comes after it holds is not judged.
        else:
            self._claims.append(claim)
            self._context.live.count_assertion()
        self._next_look = 0

    def mark_stable(self, point: int) -> None:
        self._moments["stable"] = sorted({*self._moments["stable"], point})

    def end_body(self) -> Future[None]:
        """Done once the test has passed."""
        self._moments["body_end"].append(history_of(self._context).refresh())
        self._next_look, self._news_at = 0, time.monotonic()
        for each in self._properties():
            each.is_stale = True
        return self._finished

    def has_work(self, wait_is_over: bool) -> bool:
        """Starts a round, if one is due: the prelude then runs what `next_check` gives it."""
        now = time.monotonic()
        if self._finished.done() or not (wait_is_over or now >= self._next_look):
            return False
        is_due = wait_is_over or not self._next_look
        self._next_look = now + POLL_SECONDS
        before, self._limit = self._limit, history_of(self._context).refresh()
        if self._limit > before:
            is_due, self._news_at = True, now
        elif self._moments["body_end"] and now - self._news_at >= QUIET_SECONDS:
            is_due |= self._limit not in self._moments["stable"]
            self.mark_stable(self._limit)
        for each in self._properties():
            each.is_stale |= is_due and not each.tripped
        return is_due

    def next_check(self, judging: Judging) -> list[object] | None:
        history = history_of(self._context)
        for claim in self._claims:
            if isinstance(claim, Monitor):
                numbers = history.matching(claim.on)
                if not (batch := history.select(numbers, claim.seen, self._limit, BATCH)):
                    continue
                claim.seen = batch[-1].seq
                check: list[object] = [claim.number, pack(self._context, batch)]
            elif reading := claim.next_reading(history, self._moments, self._limit):
                judging.reading, check = reading, [claim.predicate.number, None]
            else:
                continue
            self._current, judging.subject = claim, str(claim)
            return check
        self._end_round()
        return None

    def checked(self, judging: Judging, answer: int) -> None:
        """A predicate's truth, or the number of the event that a monitor refused, or 0."""
        claim, reading = self._current, judging.reading
        judging.end()
        if isinstance(claim, Monitor):
            if answer:
                self._violated(claim, answer)
            return
        assert claim and reading
        claim.tripped, claim.has_answered = False, True
        if claim.kind == "always":
            if not answer:
                self._violated(claim, reading.horizon)
        elif answer:
            claim.is_finished = True
            if claim.kind == "terminate_when":
                self._is_terminated, self._limit = True, reading.horizon

    def still_open(self) -> list[str]:
        return [
            f"{each} never held" if each.has_opened else f"the anchor of {each} never came"
            for each in self._unsatisfied()
        ]

    def _properties(self) -> list[Property]:
        return [each for each in self._claims if isinstance(each, Property)]

    def _unsatisfied(self) -> list[Property]:
        return [p for p in self._properties() if p.kind == "eventually" and not p.is_finished]

    def _violated(self, claim: Monitor | Property, point: int) -> None:
        event = history_of(self._context).events[point - 1] if point else None
        if isinstance(claim, Monitor) and event:
            func, reason = "monitor", f"{claim} failed on {_steady_text(event)}"
        else:
            func, reason = "always", f"{claim} was violated"
        actual = f"False at {_full_text(event)}" if event else "False before any event"
        failed = Assertion(func, reason, "True", actual)
        self._violation = Verdict(Outcome.FAILED, reason, "assertion", claim.location, failed)
        self._limit = point - 1

    def _end_round(self) -> None:
        self._next_look = time.monotonic() + POLL_SECONDS
        if self._violation:
            raise TestEnded(self._violation)
        unsatisfied = self._unsatisfied()
        if self._is_terminated and unsatisfied:
            reason = f"terminate_when ended the test, and {self.still_open()[0]}"
            failed = Assertion("eventually", reason, "True", "False")
            location = unsatisfied[0].location
            raise TestEnded(Verdict(Outcome.FAILED, reason, "assertion", location, failed))
        if self._is_terminated or (self._moments["body_end"] and not unsatisfied):
            for claim in self._claims:
                self._report_if_vacuous(claim)
            if self._is_terminated:
                raise TestEnded(Verdict(Outcome.PASSED))
            self._finished.set_result(None)

    def _report_if_vacuous(self, claim: Monitor | Property) -> None:
        if isinstance(claim, Monitor):
            if claim.seen:
                return
            unmatched = f"no event matched {claim.on}", "Check the globs of on=."
            why, remedy = history_of(self._context).blind_spot(claim.on) or unmatched
        elif claim.kind != "always" or claim.has_answered:
            return
        elif claim.has_opened:
            why, remedy = "an event that it reads never came", "Check the predicate's globs."
        else:
            why, remedy = "its window never opened", "Check the first anchor of between=."
        assert self._context.live
        message = f"{claim} could not fail: {why}"
        self._context.live.diagnose(Diagnostic("warning", Code.VACUOUS_ASSERTION, message, remedy))


def watch_of(context: Context) -> Watch:
    return context.state(Watch, lambda: Watch(context))


def _steady_text(event: Event) -> str:
    fields = [f"{name}={event.fields[name]}" for name in _STEADY_FIELDS if event.fields.get(name)]
    shown = f" ({', '.join(fields)})" if fields and event.type not in ("stdout", "stderr") else ""
    return f'a {event.type} event of "{event.service}"{shown}'


def _full_text(event: Event) -> str:
    fields = " ".join(f"{name}={value}" for name, value in event.fields.items())
    return f"#{event.seq} {event.type} of {event.service}: {fields}"
