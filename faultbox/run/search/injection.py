"""Rules that a record of choices arms beside the test's own. Their text form is JSON."""

import re
from collections.abc import Iterator
from typing import Literal

import msgspec
from msgspec.structs import replace

from faultbox.faults import coverage
from faultbox.faults.choices import INJECT, ChoiceRecord
from faultbox.faults.rules import resolve, syscall_rule, unbound_rule
from faultbox.model.errors import BundleError, SpecError
from faultbox.model.protocol_rules import Drop, DropReply, Error, ProtocolFault, ProtocolRule
from faultbox.model.results import Choices
from faultbox.model.rules import Action, Deny, PowerCut, Record, Short, SyscallRule
from faultbox.model.services import Interface, Service
from faultbox.model.spelling import attribute, quoted
from faultbox.model.suite import Suite
from faultbox.protocols import codec
from faultbox.run.live import LiveTest
from faultbox.run.step_cuts import AFTER_STEP, StepCut

# Tells these rules from the test's own, in reports and events.
LABEL = "added by sweep"
TRACE, SHORT, POWER_CUT = "trace", "short", "power_cut"


class _Injection(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    @property
    def choices(self) -> Choices:
        """The record that arms it."""
        return {INJECT + msgspec.json.encode(self).decode(): []}


class CallInjection(_Injection, frozen=True, tag="syscall"):
    service: str
    syscall: str
    # An errno, SHORT, POWER_CUT or TRACE.
    action: str = TRACE
    path: str | None = None
    # A service and its interface.
    to: tuple[str, str] | None = None
    # Zero never fires, and only counts the calls.
    nth: int = 0

    @property
    def site(self) -> str:
        operand = ".".join(self.to) if self.to else self.path
        return " ".join(filter(None, (self.service, self.syscall, operand)))

    def rule(self, suite: Suite) -> SyscallRule:
        _service(suite, self.service)
        special: dict[str, Action] = {TRACE: Record(), SHORT: Short(1), POWER_CUT: PowerCut()}
        unbound = replace(
            unbound_rule(special.get(self.action) or Deny(self.action)),
            path=self.path,
            to=_interface(suite, *self.to) if self.to else None,
            nth=self.nth or None,
            probability=float(bool(self.nth) or self.action == TRACE),
            label="" if self.action == TRACE else LABEL,
        )
        return syscall_rule(self.syscall, unbound, {})

    def starlark(self) -> str:
        special = {SHORT: (SHORT, ["1"]), POWER_CUT: (POWER_CUT, [])}
        name, words = special.get(self.action, ("deny", [quoted(self.action)]))
        words += [f"path = {quoted(self.path)}"] if self.path else []
        words += [f"to = {_reference(*self.to)}"] if self.to else []
        action = f"{name}({', '.join(words)}, nth = {self.nth})"
        return f"fault_start({_variable(self.service)}, {self.syscall} = {action})"


class RequestInjection(_Injection, frozen=True, tag="request"):
    caller: str
    to: tuple[str, str]
    action: Literal["drop", "drop_reply", "error"] = "drop"
    matchers: tuple[tuple[str, str], ...] = ()
    # Zero never fires, and only makes each request an event.
    nth: int = 0

    @property
    def site(self) -> str:
        globs = (glob for _, glob in self.matchers)
        return " ".join([self.caller, "->", ".".join(self.to), *globs])

    def fault(self, suite: Suite) -> ProtocolFault:
        actions: dict[str, Drop | DropReply | Error] = {
            action.kind: action for action in (Drop(), DropReply(), Error())
        }
        chance, nth = float(bool(self.nth)), self.nth or None
        rule = ProtocolRule(actions[self.action], self.matchers, chance, nth, label=LABEL)
        interface = _interface(suite, *self.to)
        codec(interface.protocol).check(rule)
        return ProtocolFault(interface, (rule,), _service(suite, self.caller).name)

    def starlark(self) -> str:
        words = [
            *(f"{name} = {quoted(glob)}" for name, glob in self.matchers),
            f"nth = {self.nth}",
        ]
        rule = f"{self.action}({', '.join(words)})"
        return f"fault_start({_reference(*self.to)}, {rule}, source = {_variable(self.caller)})"


class StepInjection(_Injection, frozen=True, tag="step"):
    service: str
    action: Literal["power_cut"] = "power_cut"
    # Zero never fires, and only counts the steps.
    nth: int = 0

    @property
    def site(self) -> str:
        return f"{self.service} {AFTER_STEP}"

    def starlark(self) -> str:
        name = _variable(self.service)
        return f"crash({name}, lose_unsynced = True); restart({name})  # {AFTER_STEP} {self.nth}"


Injection = CallInjection | RequestInjection | StepInjection


def filter_needs(suite: Suite, choices: Choices) -> Iterator[coverage.FilterTooNarrow]:
    """What the filters must hold before the services start."""
    for each in _injections(ChoiceRecord(0, choices)):
        if isinstance(each, CallInjection):
            name, calls = each.service, frozenset(resolve(each.syscall))
            if each.action == POWER_CUT:
                calls |= {coverage.DURABILITY}
        elif isinstance(each, StepInjection):
            name, calls = each.service, frozenset([coverage.DURABILITY])
        else:
            name, calls = each.caller, frozenset([coverage.PROXYING])
        yield coverage.FilterTooNarrow(_service(suite, name).name, calls)


def arm_injected(live: LiveTest, suite: Suite, record: ChoiceRecord) -> None:
    for each in _injections(record):
        if isinstance(each, CallInjection):
            live.arm(each.service, [each.rule(suite)])
        elif isinstance(each, StepInjection):
            live.step_cuts.append(StepCut(each.service, each.nth, LABEL))
        else:
            live.arm_proxy(each.fault(suite))


def _injections(record: ChoiceRecord) -> Iterator[Injection]:
    for text in record.injected:
        try:
            yield msgspec.json.decode(text, type=Injection)
        except msgspec.DecodeError as error:
            raise BundleError(
                f"the recorded fault {text} cannot be read: {error}",
                "Use the version of Faultbox that wrote the bundle.",
            ) from None


def _service(suite: Suite, name: str) -> Service:
    if name not in suite.services:
        raise _gone(f'service "{name}"')
    return suite.services[name]


def _interface(suite: Suite, service: str, name: str) -> Interface:
    for interface in _service(suite, service).interfaces:
        if interface.name == name:
            return interface
    raise _gone(f"interface {service}.{name}")


def _gone(what: str) -> SpecError:
    return SpecError(f"the spec has no {what}, which a recorded fault names", "Sweep it again.")


def _variable(service: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", service)


def _reference(service: str, interface: str) -> str:
    return attribute(_variable(service), interface)
