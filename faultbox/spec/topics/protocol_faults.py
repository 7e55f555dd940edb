"""Protocol rules and partitions. `fault` and its relatives hand their interface targets here."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from faultbox.faults.firing import check_counts
from faultbox.model.errors import SpecError, did_you_mean
from faultbox.model.protocol_rules import (
    Blackhole,
    Drop,
    DropReply,
    Error,
    Partition,
    ProtocolAction,
    ProtocolFault,
    ProtocolRule,
    Response,
    Throttle,
)
from faultbox.model.quantities import parse_duration, parse_probability, parse_rate
from faultbox.model.rules import Delay, SyscallRule
from faultbox.model.services import Interface, Service
from faultbox.model.sources import Attached, Container, Program
from faultbox.protocols import codec
from faultbox.spec.calls import Builtin, Call, CallArguments, holds, unwrap
from faultbox.spec.values import Ref, portable

MATCHERS = ("method", "path", "command", "key", "query")
# A spec that calls one of these is proxied from its services' start.
RULE_NAMES = frozenset(
    (
        "error",
        "response",
        "delay",
        "drop",
        "drop_reply",
        "blackhole",
        "throttle",
        "partition",
        "partition_start",
    )
)
_OPTIONS = (*MATCHERS, "probability", "label", "nth", "after")
_DIRECTIONS = ("both", "a_to_b", "b_to_a")
_A_RULE = "a protocol rule such as error(), delay(delay=) or drop()"


class _Partitions(msgspec.Struct):
    """The windows that partition_start opened, by the two services."""

    windows: dict[frozenset[str], list[int]] = msgspec.field(default_factory=dict)


def _error(call: Call) -> Ref:
    given = call.bind(keywords=("status", "message", "code", *_OPTIONS))
    status, code = given.optional("status", int), given.get("code", str, "")
    return _rule(call, given, Error(status, given.get("message", str, ""), code))


def _response(call: Call) -> Ref:
    given = call.bind(keywords=("status", "body", "headers", "value", *_OPTIONS))
    body, headers = _data(given, "body"), given.get("headers", dict, {})
    if not all(isinstance(each, str) for pair in headers.items() for each in pair):
        raise SpecError("response(): headers= must be a dict of strings")
    text = body if body is None or isinstance(body, str) else json.dumps(body)
    status = given.optional("status", int)
    return _rule(call, given, Response(status, text, tuple(headers.items()), _data(given, "value")))


def protocol_delay(call: Call) -> Ref:
    given = call.bind("delay", keywords=_OPTIONS)
    return _rule(call, given, Delay(parse_duration(given.required("delay", object))))


def _throttle(call: Call) -> Ref:
    given = call.bind("rate", keywords=_OPTIONS)
    return _rule(call, given, Throttle(parse_rate(given.required("rate", str))))


def _plain(action: ProtocolAction) -> Builtin:
    return lambda call: _rule(call, call.bind(keywords=_OPTIONS), action)


def _data(given: CallArguments, keyword: str) -> Any:
    try:
        return portable(given.raw(keyword))
    except ValueError as error:
        raise SpecError(f"{given.call}(): {keyword}= must be plain data, but {error}") from None


def _rule(call: Call, given: CallArguments, action: ProtocolAction) -> Ref:
    rule = ProtocolRule(
        action,
        tuple((name, given.required(name, str)) for name in MATCHERS if given.has(name)),
        parse_probability(given.get("probability", object, 1)),
        given.optional("nth", int),
        given.get("after", int, 0),
        given.get("label", str, ""),
        call.location,
    )
    check_counts(rule.nth, rule.after)
    for name, glob in rule.matchers:
        if not glob:
            raise SpecError(f"{call.name}(): {name}= is empty", "Leave it out to match everything.")
    return call.context.refs.add(rule, str(action))


def names_interface(call: Call) -> bool:
    """Whether a call of `fault` has an interface, or rules without keywords, in it."""
    return any(holds(each, Interface) or holds(each, ProtocolRule) for each in call.args)


def interface_of(call: Call, value: object) -> Interface:
    """A service stands for its interface, if it has just one."""
    if holds(value, Service):
        service = unwrap(value, Service, "")
        if len(service.interfaces) != 1:
            names = ", ".join(map(str, service.interfaces)) or "it has none"
            raise SpecError(
                f"{call.name}(): a protocol rule needs an interface", f"Name one: {names}."
            )
        return service.interfaces[0]
    interface = unwrap(value, Interface, f"{call.name}() needs a service or an interface first")
    if not interface.service:
        raise SpecError(f"{call.name}() needs an interface of a service, such as db.main")
    return interface


def protocol_fault(
    call: Call, target: object, values: Sequence[object], given: CallArguments
) -> ProtocolFault:
    """`given` may hold source= and reconnect=."""
    interface = interface_of(call, target)
    flat = [item for value in values for item in (value if isinstance(value, list) else [value])]
    rules = tuple(_as_protocol_rule(call, value) for value in flat)
    if not rules:
        raise SpecError(f"{call.name}() has no rule", f"After the interface comes {_A_RULE}.")
    for rule in rules:
        codec(interface.protocol).check(rule)
    source = given.made("source", Service, "the calling service")
    if source and not _makes_calls(source):
        raise SpecError(f'source= is "{source.name}", whose calls Faultbox cannot intercept')
    return ProtocolFault(
        interface, rules, source.name if source else None, given.get("reconnect", bool, False)
    )


def fault_on_interface(call: Call) -> ProtocolFault:
    for keyword, value in call.kwargs.items():
        if holds(value, SyscallRule) or holds(value, ProtocolRule):
            raise SpecError(
                f"{call.name}(): {keyword}= cannot be given with an interface or protocol rules",
                "Protocol rules take no keyword, and syscall rules need a fault() of their own.",
            )
    given = CallArguments(call.name, call.kwargs, ("source", "reconnect"))
    return protocol_fault(call, call.args[0], call.args[1:], given)


def _as_protocol_rule(call: Call, value: object) -> ProtocolRule:
    if holds(value, SyscallRule):
        rule = unwrap(value, SyscallRule, "")
        if isinstance(rule.action, Delay) and not rule.to and not rule.max_fires:
            matchers = (("path", rule.path),) if rule.path else ()
            check_counts(rule.nth, rule.after)
            chance = (rule.probability, rule.nth, rule.after)
            return ProtocolRule(rule.action, matchers, *chance, rule.label, call.location)
    found = unwrap(value, ProtocolRule, f"{call.name}(): after the interface comes {_A_RULE}")
    return replace(found, location=call.location)


def _makes_calls(service: Service) -> bool:
    return isinstance(service.source, Program | Container | Attached)


def _read_partition(call: Call, *extra: str) -> tuple[Partition, CallArguments]:
    given = call.bind("a", "b", keywords=("direction", "reconnect", *extra))
    a, b = (unwrap(given.raw(n), Service, f"{call.name}() needs two services") for n in "ab")
    direction: Any = given.get("direction", str, "both")
    if direction not in _DIRECTIONS:
        raise SpecError(f'"{direction}" is not a direction', did_you_mean(direction, _DIRECTIONS))
    if not any(_makes_calls(x) and y.interfaces for x, y in ((a, b), (b, a))) or a is b:
        raise SpecError(
            f'there is no traffic between "{a.name}" and "{b.name}" that Faultbox can intercept',
            "A partition needs two services, of which one calls an interface of the other.",
        )
    reconnect = given.get("reconnect", bool, False)
    return Partition(a.name, b.name, direction, reconnect, call.location), given


def _partition(call: Call) -> list[int]:
    partition, given = _read_partition(call, "run")
    if given.function("run") is None:
        raise SpecError(
            "partition() needs run=, the function to call meanwhile",
            "To keep it in force, use partition_start().",
        )
    return [call.live.arm_proxy(partition)]


def _partition_start(call: Call) -> None:
    partition, _ = _read_partition(call)
    started = call.context.state(_Partitions).windows
    pair = frozenset((partition.a, partition.b))
    started.setdefault(pair, []).append(call.live.arm_proxy(partition))


def _partition_stop(call: Call) -> None:
    live, (partition, _) = call.live, _read_partition(call)
    pair = frozenset((partition.a, partition.b))
    for window in reversed(call.context.state(_Partitions).windows.pop(pair, [])):
        live.disarm(window)


BUILTINS: dict[str, Builtin] = {
    "error": _error,
    "response": _response,
    "drop": _plain(Drop()),
    "drop_reply": _plain(DropReply()),
    "blackhole": _plain(Blackhole()),
    "throttle": _throttle,
    "partition": _partition,
    "partition_start": _partition_start,
    "partition_stop": _partition_stop,
}
