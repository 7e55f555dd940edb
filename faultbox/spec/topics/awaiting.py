"""await_event and await_stable. Both poll, so they also work in a branch of parallel()."""

import time

import msgspec

from faultbox.model.errors import SpecError
from faultbox.model.events import Event
from faultbox.model.quantities import parse_seconds
from faultbox.spec.calls import Builtin, Call, unwrap
from faultbox.spec.topics.event_values import BATCH, pack
from faultbox.spec.topics.history import POLL_SECONDS, history_of
from faultbox.spec.topics.matchers import A_MATCHER, Matcher, given_matcher
from faultbox.spec.topics.watch import QUIET_SECONDS, watch_of
from faultbox.spec.values import Function, Ref
from faultbox.spec.waiting import Wait


class _Search(msgspec.Struct):
    numbers: list[int]
    seen: int = 0


class _Quiet(msgspec.Struct):
    seconds: float
    ignored: list[int]
    heard: int = -1
    since: float = msgspec.field(default_factory=time.monotonic)


def _await_event(call: Call) -> Ref:
    live = call.live
    if not call.args and not call.kwargs:
        raise SpecError("await_event() needs a matcher or a function of an event")
    by_function = len(call.args) == 1 and isinstance(call.args[0], Function)
    matcher = given_matcher(call.name, [] if by_function else call.args, call.kwargs)
    numbers = [] if live.is_rehearsal else history_of(call.context).matching(matcher)
    return call.context.refs.add(_Search(numbers), "a wait for an event")


def _candidates(call: Call) -> list[object]:
    """Whether to take the first of them unasked, and the next events that match."""
    if call.context.is_rehearsal:
        return [True, pack(call.context, [Event(0, 0, "", "", "", {}, {})])]
    search, history = call.args[0].value, history_of(call.context)
    batch = history.select(search.numbers, search.seen, history.refresh(), BATCH)
    search.seen = batch[-1].seq if batch else search.seen
    call.judging.subject = "the predicate of await_event()"
    return [False, pack(call.context, batch)]


def _awaited(call: Call) -> Wait | None:
    ref, found = call.args
    call.judging.end()
    if found:
        call.context.refs.release(ref)
        call.live.count_assertion()
    elif not ref.value.numbers or ref.value.numbers[-1] == ref.value.seen:
        return Wait(call.live.sleep(POLL_SECONDS))
    return None


def _await_stable(call: Call) -> Ref:
    live, given = call.live, call.bind("quiescence_window", "ignore")
    window = given.raw("quiescence_window")
    seconds = QUIET_SECONDS if window is None else parse_seconds(window)
    ignore = given.get("ignore", object, [])
    demand = f"await_stable(): ignore= takes {A_MATCHER}, or a list of them"
    listed = ignore if isinstance(ignore, list) else [ignore]
    matcher = Matcher("any", parts=tuple(unwrap(each, Matcher, demand) for each in listed))
    ignored = [] if live.is_rehearsal else history_of(call.context).matching(matcher)
    return call.context.refs.add(_Quiet(seconds, ignored), "a wait for quiet")


def _is_stable(call: Call) -> Wait | bool:
    if call.context.is_rehearsal:
        return True
    [ref] = call.args
    quiet, now = ref.value, time.monotonic()
    point = history_of(call.context).refresh()
    if (heard := point - len(quiet.ignored)) != quiet.heard:
        quiet.heard, quiet.since = heard, now
    if now - quiet.since < quiet.seconds:
        return Wait(call.live.sleep(min(POLL_SECONDS, quiet.seconds)), lambda _: False)
    call.context.refs.release(ref)
    watch_of(call.context).mark_stable(point)
    return True


BUILTINS: dict[str, Builtin] = {
    "await_event": _await_event,
    "_candidates": _candidates,
    "_awaited": _awaited,
    "await_stable": _await_stable,
    "_is_stable": _is_stable,
}
