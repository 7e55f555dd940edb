"""Syscall faults and traces: the actions, and the windows in which they are armed."""

from collections.abc import Callable
from functools import partial

import msgspec
from msgspec.structs import replace

from faultbox.faults.rules import resolve, syscall_rule, unbound_rule
from faultbox.model.errors import SpecError, did_you_mean
from faultbox.model.leaves import label_of
from faultbox.model.mocks import Mock
from faultbox.model.protocol_rules import ProtocolRule
from faultbox.model.quantities import parse_duration, parse_probability
from faultbox.model.rules import (
    Action,
    Allow,
    Delay,
    Deny,
    Hold,
    PowerCut,
    Record,
    Short,
    SyscallRule,
)
from faultbox.model.services import Interface, Operation, Service
from faultbox.model.sources import Remote
from faultbox.spec import unsupported
from faultbox.spec.calls import Builtin, Call, CallArguments, holds, unwrap
from faultbox.spec.topics import protocol_faults
from faultbox.spec.topics.choices import split
from faultbox.spec.values import Ref

_OPTIONS = ("probability", "label", "path", "to", "nth", "after", "max_fires", "mode")
# 2 to the power of this is still a number of leaves that a plan may have.
_MOST_FIRES = 13
_RuleReader = Callable[[Call], dict[str, SyscallRule]]


class _Started(msgspec.Struct):
    """The windows that fault_start and trace_start opened, by kind, service and interface."""

    windows: dict[tuple[str, str, str], list[int]] = msgspec.field(default_factory=dict)


def _deny(call: Call) -> Ref:
    given = call.bind("errno", keywords=_OPTIONS)
    return _action(call, given, Deny(given.required("errno", str).upper()))


def _delay(call: Call) -> Ref:
    if call.kwargs.keys() & {"delay", *protocol_faults.MATCHERS} - {"path"}:
        return protocol_faults.protocol_delay(call)
    given = call.bind("duration", keywords=_OPTIONS)
    return _action(call, given, Delay(parse_duration(given.required("duration", object))))


def _short(call: Call) -> Ref:
    given = call.bind("bytes", keywords=_OPTIONS)
    return _action(call, given, Short(given.required("bytes", int)))


def _allow(call: Call) -> Ref:
    return _action(call, call.bind(keywords=_OPTIONS), Allow())


def _action(call: Call, given: CallArguments, action: Action) -> Ref:
    peer = given.made("to", Interface, "an interface of a service, such as db.main")
    if peer is not None and not peer.service:
        raise SpecError("to= must be an interface of a service, such as db.main")
    rule = replace(
        unbound_rule(action),
        probability=parse_probability(given.get("probability", object, 1)),
        label=given.get("label", str, ""),
        path=given.optional("path", str),
        to=peer,
        nth=given.optional("nth", int),
        after=given.get("after", int, 0),
        max_fires=_max_fires(given),
    )
    return call.context.refs.add(rule, str(action))


def _max_fires(given: CallArguments) -> int:
    count = given.optional("max_fires", int)
    mode = given.get("mode", str, "stochastic" if count is None else "exhaustive")
    if mode not in ("exhaustive", "stochastic"):
        raise SpecError(f'"{mode}" is not a mode', did_you_mean(mode, ("exhaustive", "stochastic")))
    if (mode == "exhaustive") != (count is not None):
        raise SpecError('max_fires= and mode="exhaustive" go together')
    if count is not None and not 1 <= count <= _MOST_FIRES:
        raise SpecError(f"max_fires= must be from 1 to {_MOST_FIRES}")
    if count is not None and (not given.has("probability") or given.has("nth")):
        raise SpecError("max_fires= needs probability=, and cannot go with nth=")
    return count or 0


def _hold(call: Call) -> Ref:
    return _action(call, call.bind(keywords=_OPTIONS), Hold())


def _power_cut(call: Call) -> Ref:
    return _action(call, call.bind(keywords=_OPTIONS), PowerCut())


def _release(call: Call) -> None:
    call.live.release(_target(call, call.bind("service").raw("service")).name)


def bound_rule(call: Call, service: Service, keyword: str, unbound: SyscallRule) -> SyscallRule:
    """Ready to arm. With max_fires=, this is where the test splits."""
    rule = replace(syscall_rule(keyword, unbound, service.ops), location=call.location)
    if not rule.max_fires:
        return rule
    patterns = [f"{bits:0{rule.max_fires}b}" for bits in range(2**rule.max_fires)]
    _, position = split(call, label_of(f"{service.name}.{rule.label or keyword}"), patterns)
    return replace(rule, pattern=patterns[position])


def _op(call: Call) -> Ref:
    given = call.bind("syscalls", "path")
    names = _syscall_names(given)
    for name in names:
        resolve(name)
    return call.context.refs.add(Operation(names, given.optional("path", str)), "op(...)")


def _syscall_names(given: CallArguments) -> tuple[str, ...]:
    if names := given.items("syscalls", str):
        return tuple(dict.fromkeys(names))
    raise SpecError(f"{given.call}() needs syscalls=", 'Name some, as in syscalls=["write"].')


def _fault_rules(call: Call) -> dict[str, SyscallRule]:
    example = 'Give each rule under the name of its syscall, as in write=deny("EIO").'
    if call.args:
        raise SpecError(f"{call.name}() cannot take {call.args[0]!r} without a keyword", example)
    if not call.kwargs:
        raise SpecError(f"{call.name}() has no rule", example)
    rules = {}
    for keyword, value in call.kwargs.items():
        if holds(value, ProtocolRule):
            raise SpecError(
                f"{call.name}(): {keyword}= was given the protocol rule {value!r}",
                'Use deny() or delay("1s") for a syscall, or give the rule after an interface.',
            )
        if keyword == "source" and holds(value, Service):
            raise SpecError(
                f"{call.name}(): source= applies to protocol rules",
                "A syscall rule picks its peer with to=.",
            )
        if not holds(value, SyscallRule):
            unsupported.refuse_keyword(call.name, keyword)
        demand = f"{call.name}(): {keyword}= must be deny(), delay(), short(), hold() or allow()"
        rules[keyword] = unwrap(value, SyscallRule, demand)
    return rules


def _trace_rules(call: Call) -> dict[str, SyscallRule]:
    return dict.fromkeys(_syscall_names(call.bind("syscalls")), unbound_rule(Record()))


def _target(call: Call, value: object) -> Service:
    service = unwrap(value, Service, f"{call.name}() needs a service first")
    if isinstance(service.source, Remote):
        raise SpecError(
            f'the syscalls of "{service.name}" cannot be faulted or traced: it is remote',
            f"Fault a service that calls it, as in connect=deny(..., to={service.interfaces[0]}).",
        )
    if isinstance(service.source, Mock):
        raise SpecError(
            f'the syscalls of "{service.name}" cannot be faulted or traced: it is a mock',
            f"Give it a protocol rule, as in fault({service.interfaces[0]}, drop(), run=...).",
        )
    if not service.seccomp:
        raise SpecError(
            f'the syscalls of "{service.name}" cannot be faulted or traced: it has seccomp=False',
            "Remove seccomp=False from the service.",
        )
    return service


def _one_target(call: Call) -> list[Service]:
    return [_target(call, next(iter(call.args), None))]


def read_fault(call: Call) -> tuple[Service, dict[str, SyscallRule]]:
    """The service that comes first, and the unbound rules by keyword."""
    return _one_target(call)[0], _fault_rules(replace(call, args=call.args[1:]))


def note_started(call: Call, service: str, interface: str, window: int) -> None:
    """Has `fault_stop` close the window."""
    started = call.context.state(_Started).windows
    started.setdefault(("fault", service, interface), []).append(window)


def _many_targets(call: Call) -> list[Service]:
    if not call.args or not isinstance(call.args[0], list) or not call.args[0]:
        raise SpecError(f"{call.name}() needs a list of one or more services first")
    return [_target(call, value) for value in call.args[0]]


def _arm(call: Call, services: list[Service], read_rules: _RuleReader) -> list[int]:
    live = call.live
    unbound = read_rules(replace(call, args=call.args[1:]))
    # All are checked before any is armed.
    rules = {
        service.name: [
            bound_rule(call, service, keyword, rule) for keyword, rule in unbound.items()
        ]
        for service in services
    }
    return [live.arm(name, bound) for name, bound in rules.items()]


def _open_for_run(
    kind: str, read_targets: Callable[[Call], list[Service]], read_rules: _RuleReader, call: Call
) -> list[int]:
    run = {"run": call.kwargs.pop("run", None)}
    if CallArguments(call.name, run, ("run",)).function("run") is None:
        raise SpecError(
            f"{call.name}() needs run=, the function to call meanwhile",
            f"To keep the rules armed, use {kind}_start().",
        )
    if call.name == "fault" and protocol_faults.names_interface(call):
        fault = protocol_faults.fault_on_interface(call)
        return [call.live.arm_proxy(fault)]
    return _arm(call, read_targets(call), read_rules)


def _disarm(call: Call) -> None:
    for window in reversed(call.args):
        call.live.disarm(window)


def _start(kind: str, read_rules: _RuleReader, call: Call) -> None:
    if "run" in call.kwargs:
        raise SpecError(f"{call.name}() takes no run=", f"Use {kind}(..., run=).")
    if kind == "fault" and protocol_faults.names_interface(call):
        fault = protocol_faults.fault_on_interface(call)
        key = (kind, fault.interface.service, fault.interface.name)
        windows = [call.live.arm_proxy(fault)]
    else:
        [service] = _one_target(call)
        key, windows = (kind, service.name, ""), _arm(call, [service], read_rules)
    call.context.state(_Started).windows.setdefault(key, []).extend(windows)


def _stop(kind: str, call: Call) -> None:
    """A service stands for its interfaces too."""
    live, started = call.live, call.context.state(_Started).windows
    target = call.bind("service").raw("service")
    if holds(target, Interface):
        interface = protocol_faults.interface_of(call, target)
        scope: tuple[str, ...] = (kind, interface.service, interface.name)
    else:
        scope = (kind, unwrap(target, Service, f"{call.name}() needs a service first").name)
    for key in [key for key in reversed(started) if key[: len(scope)] == scope]:
        for window in reversed(started.pop(key)):
            live.disarm(window)


# What these builtins do for a service or an interface. fault_assumptions.py lists them.
plain_fault = partial(_open_for_run, "fault", _one_target, _fault_rules)
plain_fault_start = partial(_start, "fault", _fault_rules)
plain_fault_stop = partial(_stop, "fault")

BUILTINS: dict[str, Builtin] = {
    "deny": _deny,
    "delay": _delay,
    "short": _short,
    "allow": _allow,
    "hold": _hold,
    "power_cut": _power_cut,
    "release": _release,
    "op": _op,
    "fault_all": partial(_open_for_run, "fault", _many_targets, _fault_rules),
    "trace": partial(_open_for_run, "trace", _one_target, _trace_rules),
    "trace_start": partial(_start, "trace", _trace_rules),
    "trace_stop": partial(_stop, "trace"),
    "_disarm": _disarm,
}
