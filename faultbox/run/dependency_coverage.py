"""Which tests fault which `depends_on`, as far as their rehearsals show."""

from collections.abc import Sequence

import msgspec

from faultbox.model.leaves import Leaf
from faultbox.model.protocol_rules import Partition, ProtocolFault
from faultbox.model.rules import Allow, Record, SyscallRule
from faultbox.run.planning import rehearse
from faultbox.spec import Spec

_Armed = tuple[str, Sequence[SyscallRule]] | ProtocolFault | Partition


class Dependency(msgspec.Struct, frozen=True):
    service: str
    depends_on: str
    faulted_by: list[str]


def dependency_coverage(spec: Spec, leaves: Sequence[Leaf]) -> list[Dependency]:
    tests = {test.name: test for test in spec.suite.tests}
    services = spec.suite.services.values()
    found = [Dependency(each.name, needed, []) for each in services for needed in each.depends_on]
    for leaf in leaves:
        if leaf.pruned or not found:
            continue
        armed = rehearse(spec, tests[leaf.test], leaf)[0].armed
        for each in found:
            if leaf.test not in each.faulted_by and any(_disturbs(one, each) for one in armed):
                each.faulted_by.append(leaf.test)
    return found


def _disturbs(armed: _Armed, dependency: Dependency) -> bool:
    caller, callee = dependency.service, dependency.depends_on
    if isinstance(armed, Partition):
        return {armed.a, armed.b} == {caller, callee}
    if isinstance(armed, ProtocolFault):
        return armed.interface.service == callee and armed.source in (None, caller)
    service, rules = armed
    faults = [rule for rule in rules if not isinstance(rule.action, Allow | Record)]
    if service == caller:
        return any(
            rule.to.service == callee if rule.to else "connect" in rule.syscalls and not rule.path
            for rule in faults
        )
    return service == callee and bool(faults)
