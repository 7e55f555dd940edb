"""eventually, always and monitor, and how a test comes to have them."""

from dataclasses import replace

from faultbox.model.callback import Callback
from faultbox.model.errors import Code, SpecError, did_you_mean
from faultbox.model.results import Diagnostic
from faultbox.spec.calls import Builtin, Call, CallArguments, holds, unwrap
from faultbox.spec.topics.claims import MOMENTS, Anchor, Monitor, Property
from faultbox.spec.topics.matchers import A_MATCHER, Matcher
from faultbox.spec.topics.watch import watch_of
from faultbox.spec.values import Function, Ref
from faultbox.spec.waiting import Wait

# A spec that has one of these in its text may have a predicate that trips.
PREDICATE_NAMES = frozenset(("eventually", "always", "terminate_when"))


class _Unused(list[Property]):
    """The top-level properties that no test has been given."""


def _eventually(call: Call) -> Ref:
    given = call.bind("predicate", "anchor")
    anchor = _anchor(call, given.raw("anchor"))
    return _declare(call, Property("eventually", _predicate(given), call.location, anchor))


def _always(call: Call) -> Ref:
    given = call.bind("predicate", "between")
    between = given.get("between", object, [None, None])
    if not isinstance(between, list) or len(between) != 2:
        raise SpecError("always(): between= must be a pair", 'As in ("body_start", "stable").')
    start, end = (_anchor(call, each) for each in between)
    if end == "body_start":
        raise SpecError('always(): a window cannot end at "body_start"', "Put the start first.")
    return _declare(call, Property("always", _predicate(given), call.location, start, end))


def _monitor(call: Call) -> Ref:
    given = call.bind("name", "on", keywords=("state_init", "update", "check"))
    name, on = given.required("name", str), given.made("on", Matcher, A_MATCHER)
    if on is None:
        raise SpecError("monitor() needs on=", "For every event, write on=match.event().")
    if not any([given.function("update"), given.function("check")]):
        raise SpecError("monitor() needs check=", "As in check=lambda event, state: ...")
    monitor = Monitor(name, on, call.location)
    if call.context.live is None:
        watch_of(call.context).everywhere.append(monitor)
    ref = _declare(call, monitor)
    monitor.number = ref.number
    return ref


def _predicate(given: CallArguments) -> Callback:
    if predicate := given.function("predicate"):
        return predicate
    raise SpecError(f"{given.call}() needs a predicate", "As in lambda trace: trace.count() > 0.")


def _anchor(call: Call, value: object) -> Anchor | None:
    if isinstance(value, str) and value not in MOMENTS:
        raise SpecError(f'{call.name}(): "{value}" is not an anchor', did_you_mean(value, MOMENTS))
    if value is None or isinstance(value, str):
        return value
    return unwrap(value, Matcher, f"{call.name}(): an anchor is a name or {A_MATCHER}")


def _declare(call: Call, claim: Monitor | Property) -> Ref:
    if call.context.live is not None:
        _register(call, claim)
    elif isinstance(claim, Property):
        call.context.state(_Unused).append(claim)
    return call.context.refs.add(claim, str(claim))


def _register(call: Call, claim: Monitor | Property) -> None:
    watch = watch_of(call.context)
    if call.in_branch:
        raise SpecError(f"{claim} cannot start inside parallel()", "Move it before parallel().")
    if not watch.in_body:
        raise SpecError(f"{claim} cannot start outside a test's body", "Move it into the test.")
    watch.add(claim)


def _adopt(call: Call) -> None:
    [value] = call.args
    if not (holds(value, Monitor) or holds(value, Property)):
        raise SpecError(f"{value!r} is not an eventually(), an always() or a monitor()")
    _register(call, value.value)


def _claim_monitor(call: Call) -> None:
    monitor = unwrap(call.args[0], Monitor, "each item of monitors= must be a monitor()")
    everywhere = watch_of(call.context).everywhere
    if monitor in everywhere:
        everywhere.remove(monitor)


def _terminate_when(call: Call) -> None:
    [value] = call.args
    if isinstance(value, Function):
        _register(call, Property("terminate_when", value.callback, None))
    elif holds(value, Property) and value.value.kind == "eventually":
        _register(call, replace(value.value, kind="terminate_when"))
    else:
        raise SpecError(f"terminate_when= must be a function or an eventually(), not {value!r}")


def _is_property(call: Call) -> bool:
    """Each declaration asks this about all of its expect=, which is how a property is used."""
    [value] = call.args
    if not holds(value, Property):
        return False
    if call.context.live is None and value.value in (unused := call.context.state(_Unused)):
        unused.remove(value.value)
    return True


def _warn_of_unused(call: Call) -> None:
    # What another test takes on only as it runs is not seen from here.
    if "_adopt" in call.context.sources.called:
        return
    may_end_a_test = "terminate_when" in call.context.sources.words
    for each in call.context.state(_Unused):
        if each.kind == "always" or not may_end_a_test:
            message = f"{each} checks nothing: no test uses it"
            fix = "Give it to a test's expect=, or call it inside a test."
            call.live.diagnose(Diagnostic("warning", Code.SPEC_LINT, message, fix))


def _end_body(call: Call) -> Wait | None:
    _warn_of_unused(call)
    watch = watch_of(call.context)
    return Wait(watch.end_body()) if watch.is_active else None


BUILTINS: dict[str, Builtin] = {
    "eventually": _eventually,
    "always": _always,
    "monitor": _monitor,
    "_adopt": _adopt,
    "_claim_monitor": _claim_monitor,
    "_terminate_when": _terminate_when,
    "_is_property": _is_property,
    "_end_body": _end_body,
    "_next_check": lambda call: watch_of(call.context).next_check(call.judging),
    "_checked": lambda call: watch_of(call.context).checked(call.judging, call.args[0]),
}
