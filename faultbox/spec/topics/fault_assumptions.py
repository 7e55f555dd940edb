"""Named sets of rules, which `fault` and its relatives take in place of a service."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from faultbox.faults.rules import syscall_rule
from faultbox.model.errors import Location, SpecError
from faultbox.model.protocol_rules import ProtocolFault
from faultbox.model.rules import SyscallRule
from faultbox.model.services import Interface, Service
from faultbox.spec.calls import Builtin, Call, CallArguments, holds, unwrap
from faultbox.spec.topics import protocol_faults, syscall_faults
from faultbox.spec.topics.tests import checked_name
from faultbox.spec.values import Ref, Struct

_KEYWORDS = ("target", "rules", "source", "reconnect", "description")
_IN_PRELUDE = ("name", "faults", "monitors")


class _SyscallFault(msgspec.Struct, frozen=True, eq=False):
    service: Service
    # By keyword. They are bound when armed, since max_fires= splits the test that arms them.
    rules: dict[str, SyscallRule]
    location: Location | None


class Assumption(msgspec.Struct, frozen=True, eq=False):
    name: str
    parts: tuple[_SyscallFault | ProtocolFault, ...]


class _Started(msgspec.Struct):
    windows: dict[Assumption, list[int]] = msgspec.field(default_factory=dict)


def assumptions_in(maker: str, values: Sequence[object]) -> list[Assumption]:
    demand = f"{maker}(): each item of faults= must be a fault_assumption()"
    return [unwrap(value, Assumption, demand) for value in values]


def _fault_assumption(call: Call) -> Struct:
    name, included = call.args
    options = {key: value for key, value in call.kwargs.items() if not _is_rule(key, value)}
    given = CallArguments(call.name, options | {"name": name}, (*_IN_PRELUDE, *_KEYWORDS))
    name = checked_name(call.name, given.required("name", str))
    parts = [part for each in assumptions_in(call.name, included) for part in each.parts]
    parts += _own_parts(call, given)
    if not parts:
        raise SpecError(
            f'the fault assumption "{name}" has no rule',
            'Give target= and write=deny("EIO") or rules=[drop()], or others in faults=.',
        )
    ref = call.context.refs.add(Assumption(name, tuple(parts)), f'fault_assumption("{name}")')
    return Struct({"name": name, "description": given.get("description", str, "")}, ref=ref)


def _is_rule(keyword: str, value: object) -> bool:
    return keyword not in _KEYWORDS and isinstance(value, Ref) and not holds(value, Service)


def _own_parts(call: Call, given: CallArguments) -> list[_SyscallFault | ProtocolFault]:
    keyworded = {key: value for key, value in call.kwargs.items() if _is_rule(key, value)}
    target, rules = given.raw("target"), given.items("rules", object)
    if given.has("target") != bool(keyworded or rules):
        raise SpecError("fault_assumption(): target= and its rules go together; one is missing")
    if not rules and (given.has("source") or given.has("reconnect")):
        raise SpecError("fault_assumption(): source= and reconnect= apply only to rules=")
    parts: list[_SyscallFault | ProtocolFault] = []
    if keyworded:
        if holds(target, Interface):
            raise SpecError(
                "fault_assumption(): a syscall rule needs a service as target=, not an interface"
            )
        service, unbound = syscall_faults.read_fault(replace(call, args=[target], kwargs=keyworded))
        for keyword, rule in unbound.items():
            # For its errors: a mistake shows before anything starts.
            syscall_rule(keyword, rule, service.ops)
        parts.append(_SyscallFault(service, unbound, call.location))
    if rules:
        parts.append(protocol_faults.protocol_fault(call, target, rules, given))
    return parts


def _arm(call: Call, assumptions: Sequence[Assumption]) -> list[tuple[str, str, int]]:
    """The service, interface and number of each window. A part included twice is armed once."""
    live = call.live
    parts = {id(part): part for each in assumptions for part in each.parts}
    windows = []
    for part in parts.values():
        if isinstance(part, ProtocolFault):
            windows.append((part.interface.service, part.interface.name, live.arm_proxy(part)))
            continue
        rules = [
            replace(syscall_faults.bound_rule(call, part.service, *each), location=part.location)
            for each in part.rules.items()
        ]
        windows.append((part.service.name, "", live.arm(part.service.name, rules)))
    return windows


def _arm_assumptions(call: Call) -> list[int]:
    return [window for _, _, window in _arm(call, assumptions_in(call.name, call.args))]


def _given(call: Call, *keywords: str) -> tuple[Assumption, CallArguments]:
    if len(call.args) > 1 or call.kwargs.keys() - set(keywords):
        raise SpecError(
            f"{call.name}() takes nothing{' but run=' * bool(keywords)} after a fault assumption",
            "Put the rules in the assumption, and join several with fault_assumption(faults=).",
        )
    return call.args[0].value, CallArguments(call.name, call.kwargs, keywords)


def _fault(call: Call) -> list[int]:
    _, given = _given(call, "run")
    if given.function("run") is None:
        raise SpecError(
            "fault() needs run=, the function to call meanwhile",
            "To keep the rules armed, use fault_start().",
        )
    return _arm_assumptions(call)


def _fault_start(call: Call) -> None:
    assumption, _ = _given(call)
    for service, interface, window in _arm(call, [assumption]):
        syscall_faults.note_started(call, service, interface, window)
        call.context.state(_Started).windows.setdefault(assumption, []).append(window)


def _fault_stop(call: Call) -> None:
    live, (assumption, _) = call.live, _given(call)
    for window in reversed(call.context.state(_Started).windows.pop(assumption, [])):
        live.disarm(window)


def _or_plain(with_assumption: Builtin, plain: Builtin) -> Builtin:
    def builtin(call: Call) -> object:
        is_ours = call.args and holds(call.args[0], Assumption)
        return (with_assumption if is_ours else plain)(call)

    return builtin


BUILTINS: dict[str, Builtin] = {
    "fault_assumption": _fault_assumption,
    "_arm_assumptions": _arm_assumptions,
    "fault": _or_plain(_fault, syscall_faults.plain_fault),
    "fault_start": _or_plain(_fault_start, syscall_faults.plain_fault_start),
    "fault_stop": _or_plain(_fault_stop, syscall_faults.plain_fault_stop),
}
