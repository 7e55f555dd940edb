"""A test to paste for each dependency that none faults."""

import itertools
import re
from collections.abc import Sequence

from faultbox.model.mocks import Mock
from faultbox.model.services import Service
from faultbox.model.sources import Remote
from faultbox.model.spelling import attribute, quoted
from faultbox.run.dependency_coverage import Dependency
from faultbox.spec import Spec
from faultbox.spec.review import service_variables


def suggest_tests(spec: Spec, dependencies: Sequence[Dependency]) -> list[str]:
    """Starlark for the end of the root spec. Each piece loads by itself, and with the others."""
    writer = _Writer(spec)
    return [writer.test_for(each) for each in dependencies if not each.faulted_by]


class _Writer:
    def __init__(self, spec: Spec) -> None:
        self._services = spec.suite.services
        self._root = spec.sources.root.name
        self._variables = service_variables(spec.sources)
        self._taken = {*spec.sources.names, *(test.name for test in spec.suite.tests)}

    def test_for(self, dependency: Dependency) -> str:
        caller, callee = self._services[dependency.service], self._services[dependency.depends_on]
        for service in (caller, callee):
            if service.name not in self._variables:
                return f"# To fault {callee.name}, first keep {service.name} in a public variable."
        loads: list[str] = []
        ours, theirs = self._expression(caller, loads), self._expression(callee, loads)
        if callee.interfaces:
            source = "" if isinstance(caller.source, Mock | Remote) else f", source = {ours}"
            fault = f"{attribute(theirs, callee.interfaces[0].name)}, drop(){source}"
        elif callee.seccomp:
            fault = f'{theirs}, write = deny("EIO")'
        else:
            return f"# {callee.name} cannot be faulted: it has no interface, and seccomp = False."
        name, scenario = self._fresh(f"test_{caller.name}_without_{callee.name}"), "_scenario"
        return "\n".join(
            [
                *loads,
                f"def {name}():",
                f"    def {scenario}():",
                *(f"        {line}" for line in _scenario(caller, ours, callee)),
                f"    fault({fault}, run = {scenario})",
            ]
        )

    def _expression(self, service: Service, loads: list[str]) -> str:
        variable = self._variables[service.name]
        if variable.file == self._root:
            return variable.name + variable.lookup
        alias = self._fresh(variable.name)
        loads.append(f'load({quoted(variable.file)}, {alias} = "{variable.name}")')
        return alias + variable.lookup

    def _fresh(self, wanted: str) -> str:
        stem = re.sub(r"\W", "_", wanted, flags=re.ASCII)
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        self._taken.add(name := next(each for each in names if each not in self._taken))
        return name


def _scenario(caller: Service, expression: str, callee: Service) -> list[str]:
    """Where no step can be guessed, the test fails until it has been written."""
    task = f"Make a request of {caller.name} that needs {callee.name}, and assert on the answer."
    web = next((each for each in caller.interfaces if each.protocol == "http"), None)
    if web is None:
        return [f"fail({quoted(task)})"]
    return [
        f"# Use a path that needs {callee.name}, and the status that is right without it.",
        f'assert_eq({attribute(expression, web.name)}.get(path = "/").status, 503)',
    ]
