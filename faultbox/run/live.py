"""A running test, as its spec sees it: the `model.live.Live` interface."""

import asyncio
import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from faultbox.faults.coverage import FilterTooNarrow
from faultbox.model.errors import SpecError
from faultbox.model.events import Event
from faultbox.model.results import Diagnostic, Verdict
from faultbox.model.rules import SyscallRule
from faultbox.model.services import TEST_DRIVER, Interface
from faultbox.model.steps import StepResult
from faultbox.protocols import Request, protocol
from faultbox.run.ending import Ending
from faultbox.run.stack import Stack
from faultbox.run.windows import Windows
from faultbox.targets.base import Surroundings

_BODY_SHOWN = 256


class LiveTest:
    def __init__(self, stack: Stack, surroundings: Surroundings, ending: Ending) -> None:
        self.windows = Windows(stack.injector, surroundings.events)
        self.assertions = 0
        self.steps_taken = 0
        self.diagnostics: list[Diagnostic] = []
        self._stack = stack
        self._services = surroundings.suite.services.values()
        self._loop = surroundings.loop
        self._events = surroundings.events
        self._ending = ending

    @property
    def ended(self) -> Future[Verdict]:
        return self._ending.future

    def step(
        self, interface: Interface, name: str, arguments: Mapping[str, Any]
    ) -> Future[StepResult]:
        request = protocol(interface.protocol).prepare(name, arguments)
        self.steps_taken += 1
        return asyncio.run_coroutine_threadsafe(self._take_step(interface, request), self._loop)

    def sleep(self, seconds: float) -> Future[None]:
        return asyncio.run_coroutine_threadsafe(asyncio.sleep(seconds), self._loop)

    def arm(self, service: str, rules: Sequence[SyscallRule]) -> int:
        try:
            return self.windows.open(service, rules)
        except FilterTooNarrow as narrow:
            if not self.steps_taken or not any(each.outlives_test for each in self._services):
                raise
            raise SpecError(
                f'the filter of "{service}" lacks this syscall, and the test cannot start '
                "again: its steps may have changed a service that outlives it",
                f"Add syscalls = {json.dumps(sorted(narrow.syscalls))} to the service.",
            ) from None

    def disarm(self, window: int) -> None:
        self.windows.close(window)

    def events(self, after_seq: int = 0) -> Iterator[Event]:
        self._stack.settle()
        return self._events.read(after_seq)

    def recorded_syscalls(self, service: str) -> frozenset[str]:
        return self.windows.recorded_syscalls(service)

    def count_assertion(self) -> None:
        self.assertions += 1

    def diagnose(self, diagnostic: Diagnostic) -> None:
        if diagnostic not in self.diagnostics:
            self.diagnostics.append(diagnostic)

    async def _take_step(self, interface: Interface, request: Request) -> StepResult:
        service = interface.service
        target = self._stack.targets[service]
        about = {"target": service, "interface": interface.name, "protocol": interface.protocol}
        emit = self._events.emit
        emit("step_send", TEST_DRIVER, about | request.fields, event_type=f"step_send.{service}")
        self._events.link(TEST_DRIVER, service)
        result = await request.send(target.endpoint(interface.host, interface.port))
        # What the services did to produce the answer must come before it in the trace.
        await asyncio.to_thread(self._stack.settle)
        fields = about | request.fields | _describe(result)
        emit("step_recv", TEST_DRIVER, fields, event_type=f"step_recv.{service}", after=[service])
        return result


def _describe(result: StepResult) -> dict[str, str]:
    fields = {
        "status_code": str(result.status),
        "success": str(result.ok).lower(),
        "duration_ms": str(result.duration_ms),
    }
    if result.error:
        fields["error"] = result.error
    if result.body and (not result.ok or result.status >= 400):
        fields["body"] = result.body[:_BODY_SHOWN] + "..." * (len(result.body) > _BODY_SHOWN)
    return fields
