"""plan.json: what a spec would run. It holds names and ports, never a path or a value."""

from typing import Any

from faultbox.bundle.packing import json_bytes
from faultbox.model.leaves import Leaf
from faultbox.model.services import Service
from faultbox.model.suite import Suite, TestCase

PLAN_VERSION = 1


def plan_document(suite: Suite) -> dict[str, Any]:
    tests = [
        {"name": test.name, **_cell(test), "leaves": _leaves(suite, test.name)}
        for test in suite.tests
    ]
    return {
        "schema_version": PLAN_VERSION,
        "spec": suite.path.name,
        "determinism": {
            "level": suite.contract.level,
            "strict": suite.contract.strict,
            "allow": list(suite.contract.allow),
            "declared": suite.contract.declared,
        },
        "services": [_describe(service) for service in suite.services.values()],
        "tests": tests,
        "totals": {"tests": len(tests), "leaves": sum(len(test["leaves"]) for test in tests)},
    }


def plan_json(suite: Suite) -> bytes:
    return json_bytes(plan_document(suite))


def matrix_cells(suite: Suite) -> dict[str, dict[str, dict[str, str]]]:
    """What each test's row says of its place in a fault matrix, by the test's name."""
    return {test.name: _cell(test) for test in suite.tests}


def _cell(test: TestCase) -> dict[str, dict[str, str]]:
    return {"cell": {"scenario": test.cell[0], "fault": test.cell[1]}} if test.cell else {}


def _leaves(suite: Suite, test: str) -> list[dict[str, Any]]:
    return [
        {"name": leaf.name} | ({"pruned": leaf.pruned} if leaf.pruned else {})
        for leaf in suite.leaves.get(test, [Leaf(test)])
    ]


def _describe(service: Service) -> dict[str, Any]:
    return {
        "name": service.name,
        "source": type(service.source).__name__.lower(),
        "interfaces": [
            {"name": interface.name, "protocol": interface.protocol, "port": interface.port}
            for interface in service.interfaces
        ],
        "depends_on": list(service.depends_on),
        "nondeterministic_ok": list(service.nondeterministic_ok),
    }
