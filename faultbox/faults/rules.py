"""Builds syscall rules, and refuses those that could never fire."""

import os
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from faultbox.faults.firing import check_counts
from faultbox.model.errors import SpecError, did_you_mean
from faultbox.model.families import FAMILIES, members
from faultbox.model.operands import OPERANDS
from faultbox.model.rules import Action, Short, SyscallRule
from faultbox.model.services import Operation
from faultbox.model.syscall_names import SYSCALL_NAMES

MAX_GLOB_BYTES = 512
_SHORTENABLE = frozenset((*FAMILIES["write"], "sendto", "sendmsg"))
_WITH_PEER = frozenset(
    ("connect", "shutdown", "close", "sendfile", "splice", "getsockopt", "setsockopt")
).union(*(FAMILIES[name] for name in ("write", "read", "sendto", "recvfrom", "accept")))


def resolve(name: str, ops: Mapping[str, Operation] | None = None) -> tuple[str, ...]:
    """The syscalls that a syscall, family or operation name stands for."""
    ops = ops or {}
    if name in ops:
        return tuple(dict.fromkeys(call for part in ops[name].syscalls for call in resolve(part)))
    if name in SYSCALL_NAMES:
        return members(name)
    raise SpecError(
        f'"{name}" is not a syscall, a family or an operation of this service',
        did_you_mean(name, [*ops, *SYSCALL_NAMES]),
    )


def unbound_rule(action: Action) -> SyscallRule:
    """An action that has no keyword yet. Add options with `replace`."""
    return SyscallRule("", (), action)


def syscall_rule(keyword: str, unbound: SyscallRule, ops: Mapping[str, Operation]) -> SyscallRule:
    """`unbound`'s action and options, applied to the syscalls that `keyword` names."""
    rule = replace(unbound, keyword=keyword, syscalls=resolve(keyword, ops))
    if keyword in ops and ops[keyword].path is not None:
        if rule.path is not None:
            raise SpecError(f'the operation "{keyword}" has its own path', "Remove path= here.")
        rule = replace(rule, path=ops[keyword].path)
    _check_options(rule)
    if isinstance(rule.action, Short):
        rule = _narrowed(rule, _SHORTENABLE, "short() applies to writes and sends")
    if rule.to is not None:
        rule = _narrowed(rule, _WITH_PEER, "to= applies to calls on a socket")
    if rule.path is not None:
        rule = _narrowed(rule, OPERANDS, "path= applies to calls that take a file")
    return rule


def _narrowed(rule: SyscallRule, able: Iterable[str], why: str) -> SyscallRule:
    kept = tuple(name for name in rule.syscalls if name in able)
    if not kept:
        raise SpecError(f'{why}, and "{rule.keyword}" is not one')
    return replace(rule, syscalls=kept)


def _check_options(rule: SyscallRule) -> None:
    if rule.path is not None and not 0 < len(os.fsencode(rule.path)) <= MAX_GLOB_BYTES:
        raise SpecError(f"path= must have from 1 to {MAX_GLOB_BYTES} bytes")
    if rule.path is not None and "\0" in rule.path:
        raise SpecError("path= cannot hold a NUL character")
    if rule.path is not None and rule.to is not None:
        raise SpecError("path= picks files and to= picks a peer", "Give only one of them.")
    check_counts(rule.nth, rule.after)
    if isinstance(rule.action, Short) and rule.action.length < 0:
        raise SpecError(f"short({rule.action.length}) is negative")
