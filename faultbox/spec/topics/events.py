"""events and the assertions about them.

Globs are matched here. What passes them crosses to Starlark in batches, for `where=` to judge.
"""

import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

from faultbox.model.errors import Code, SpecError
from faultbox.model.events import Event
from faultbox.model.quantities import parse_seconds
from faultbox.model.results import Assertion, Diagnostic
from faultbox.spec.calls import Builtin, Call, CallArguments
from faultbox.spec.topics.assertions import fail_test
from faultbox.spec.topics.event_filter import EventFilter
from faultbox.spec.topics.event_values import BATCH, pack
from faultbox.spec.topics.history import POLL_SECONDS
from faultbox.spec.values import Ref
from faultbox.spec.waiting import Wait

EVENTUALLY_SECONDS = 2.0


class _Scan:
    """One pass over the events that can be continued as more arrive."""

    def __init__(self, call: Call, given: dict[str, Any], patience: float = 0) -> None:
        self._live = call.live
        where = CallArguments(call.name, {"where": given.pop("where", None)}, ("where",))
        has_predicate = where.function("where") is not None
        self.filter = EventFilter(given, call.context.services, self._live)
        conditions = [str(self.filter), "where=..." if has_predicate else ""]
        self.description = ", ".join(filter(None, conditions))
        if not self.description and call.name != "events":
            raise SpecError(
                f"{call.name}() does not say which events it means",
                'Give field globs, such as syscall="write", or where=.',
            )
        self._context = call.context
        self._deadline = time.monotonic() + patience
        self._sleep_left = patience
        self._last_seq = 0
        self._matching = self._read()

    def next_batch(self) -> list[Any]:
        return pack(self._context, islice(self._matching, BATCH))

    def wait_for_more(self) -> Wait | bool:
        """Gives False once the time is up."""
        if self._sleep_left <= 0:
            return False
        pause = min(POLL_SECONDS, self._sleep_left)
        self._sleep_left = min(self._sleep_left, self._deadline - time.monotonic()) - pause
        self._matching = self._read()
        return Wait(self._live.sleep(pause), lambda _: True)

    def close(self) -> None:
        self._matching = iter(())

    def _read(self) -> Iterator[Event]:
        for event in self._live.events(self._last_seq):
            self._last_seq = event.seq
            if self.filter.matches(event):
                yield event


def _open(call: Call, given: dict[str, Any], patience: float = 0) -> Ref:
    return call.context.refs.add(_Scan(call, given, patience), "a scan of events")


def _close(call: Call, ref: Ref) -> _Scan:
    call.context.refs.release(ref)
    scan: _Scan = ref.value
    scan.close()
    return scan


def _open_by_keywords(call: Call, patience: float = 0) -> Ref:
    if call.args:
        raise SpecError(
            f"{call.name}() takes only keywords", "Give a function as where=, and globs by field."
        )
    return _open(call, call.kwargs, patience)


def _open_eventually(call: Call) -> Ref:
    timeout = call.kwargs.pop("timeout", None)
    patience = EVENTUALLY_SECONDS if timeout is None else parse_seconds(timeout)
    return _open_by_keywords(call, patience)


def _open_before(call: Call) -> list[Ref]:
    given = call.bind("first", "then")
    return [_open(call, given.required(side, dict)) for side in ("first", "then")]


def _finish_events(call: Call) -> None:
    _close(call, call.args[0])


def _finish_eventually(call: Call) -> None:
    scan, found = _close(call, call.args[0]), call.args[1]
    call.live.count_assertion()
    if not found:
        _fail_missing(call, "assert_eventually", scan)


def _finish_never(call: Call) -> None:
    scan, found = _close(call, call.args[0]), call.args[1]
    call.live.count_assertion()
    if found:
        message = f"assert_never failed: an event matches {scan.description}"
        fields = " ".join(f"{name}={value}" for name, value in found["fields"].items())
        actual = f"#{found['seq']} {found['type']} of {found['service']}: {fields}"
        fail_test(call, Assertion("assert_never", message, "no such event", actual))
    if blind_spot := scan.filter.blind_spot(call.context.contract):
        why, remedy = blind_spot
        message = f"{call.location}: assert_never({scan.description}) could not fail: {why}"
        call.live.diagnose(Diagnostic("warning", Code.VACUOUS_ASSERTION, message, remedy))


def _finish_before(call: Call) -> None:
    first, then = (_close(call, ref) for ref in call.args[0])
    earlier, later = call.args[1]
    call.live.count_assertion()
    for scan, found in ((first, earlier), (then, later)):
        if not found:
            _fail_missing(call, "assert_before", scan)
    if earlier["seq"] >= later["seq"]:
        order = f"{{{first.description}}} before {{{then.description}}}"
        actual = f"first is #{earlier['seq']} and then is #{later['seq']}"
        message = f"assert_before failed: there was no {order}"
        fail_test(call, Assertion("assert_before", message, order, actual))


def _fail_missing(call: Call, func: str, scan: _Scan) -> None:
    message = f"{func} failed: no event matches {scan.description}"
    if blind_spot := scan.filter.blind_spot(call.context.contract):
        message += f" ({blind_spot[0]})"
    fail_test(call, Assertion(func, message, f"an event with {scan.description}", "none"))


BUILTINS: dict[str, Builtin] = {
    "events": _open_by_keywords,
    "assert_never": _open_by_keywords,
    "assert_eventually": _open_eventually,
    "assert_before": _open_before,
    "_next_events": lambda call: call.args[0].value.next_batch(),
    "_wait_for_events": lambda call: call.args[0].value.wait_for_more(),
    "_finish_events": _finish_events,
    "_finish_never": _finish_never,
    "_finish_eventually": _finish_eventually,
    "_finish_before": _finish_before,
}
