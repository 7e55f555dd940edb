"""Finds a spec's mistakes without starting anything."""

import re
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Self

import msgspec
from msgspec.structs import asdict

from faultbox.model.errors import Code, FaultboxError, LaunchError, Location
from faultbox.model.events import Event
from faultbox.model.leaves import Leaf
from faultbox.model.results import Diagnostic, Outcome
from faultbox.model.services import Interface
from faultbox.model.steps import StepResult
from faultbox.model.suite import Suite
from faultbox.protocols import protocol
from faultbox.run.ending import diagnostic_of
from faultbox.run.planning import Rehearsal, plan_leaves, rehearse
from faultbox.spec import Spec
from faultbox.spec.review import lint
from faultbox.targets.process import program_of

# Errors about a name or a literal. If the spec spells that out, no answer is to blame.
_ABOUT_A_WORD = re.compile(r'(?:has no keyword|has no step) "([^"]+)"|"([^"]+)" is not an? ')
_ABOUT_THE_CALL = re.compile(r"takes only keywords|positional argument|cannot be faulted or traced")


class Finding(msgspec.Struct, frozen=True):
    diagnostic: Diagnostic
    location: Location | None = None

    @classmethod
    def of(cls, error: FaultboxError, location: Location | None = None) -> Self:
        return cls(diagnostic_of(error), error.location or location)

    def document(self) -> dict[str, Any]:
        where = vars(self.location) if self.location else {}
        return {key: value for key, value in asdict(self.diagnostic).items() if value} | where


class _Audition(Rehearsal):
    """Checks each step's arguments, and notes whether the test has been told anything made up."""

    misled = False

    def step(
        self, interface: Interface, name: str, arguments: Mapping[str, Any]
    ) -> Future[StepResult]:
        protocol(interface.protocol).prepare(name, arguments)
        self.misled = True
        return super().step(interface, name, arguments)

    def events(self, after_seq: int = 0) -> Iterator[Event]:
        self.misled = True
        return super().events(after_seq)

    def recorded_syscalls(self, service: str) -> frozenset[str]:
        self.misled = True
        return super().recorded_syscalls(service)


def check_spec(spec: Spec) -> list[Finding]:
    findings = [
        Finding(Diagnostic("warning", Code.SPEC_LINT, problem), location)
        for location, problem in lint(spec.sources)
    ]
    findings += _missing_programs(spec.suite)
    if not spec.suite.tests:
        fix = "Define a function whose name starts with test_."
        findings.append(Finding(Diagnostic("error", Code.SPEC_LOAD_FAILED, "no tests", fix)))
    try:
        findings += _in_bodies(spec, plan_leaves(spec))
    except FaultboxError as error:
        findings.append(Finding.of(error))
    return list(dict.fromkeys(findings))


def _missing_programs(suite: Suite) -> Iterator[Finding]:
    for service in suite.services.values():
        try:
            program_of(service)
        except LaunchError as error:
            yield Finding.of(error, service.location)


def _in_bodies(spec: Spec, leaves: list[Leaf]) -> Iterator[Finding]:
    tests = {test.name: test for test in spec.suite.tests}
    for leaf in leaves:
        if leaf.pruned:
            continue
        live = _Audition(leaf)
        rehearse(spec, tests[leaf.test], leaf, live)
        if not (end := live.stopped_by) or end.outcome is not Outcome.ERRORED:
            continue
        if not live.misled or _is_in_the_text(end.reason, spec.suite):
            yield Finding(Diagnostic("error", Code.SPEC_LOAD_FAILED, end.reason), end.location)
        else:
            message = f"{leaf.test} is checked only up to here, where it may need a real answer"
            yield Finding(
                Diagnostic("info", Code.PARTLY_CHECKED, message, end.reason), end.location
            )


def _is_in_the_text(reason: str, suite: Suite) -> bool:
    if named := _ABOUT_A_WORD.search(reason):
        return (named[1] or named[2]).lower() in {word.lower() for word in suite.words}
    return bool(_ABOUT_THE_CALL.search(reason))
