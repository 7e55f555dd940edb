"""A running test, as its spec sees it: the `model.live.Live` interface."""

import asyncio
import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from faultbox.faults.coverage import PROXYING, FilterTooNarrow
from faultbox.model.errors import SpecError
from faultbox.model.events import Event
from faultbox.model.leaves import Leaf
from faultbox.model.protocol_rules import Partition, ProtocolFault
from faultbox.model.results import Diagnostic, Verdict
from faultbox.model.rules import PowerCut, SyscallRule
from faultbox.model.services import TEST_DRIVER, Interface
from faultbox.model.steps import StepResult
from faultbox.protocols import Request, protocol
from faultbox.proxy.rules import Route
from faultbox.run.ending import Ending
from faultbox.run.outages import Outages
from faultbox.run.picking import Picker
from faultbox.run.proxy_windows import Proxying
from faultbox.run.stack import Stack
from faultbox.run.step_cuts import StepCut
from faultbox.run.step_proxy import StepProxy
from faultbox.run.syscall_windows import SyscallWindow
from faultbox.run.windows import Windows
from faultbox.targets.base import Surroundings

_BODY_SHOWN = 256


class LiveTest:
    is_rehearsal = False

    def __init__(
        self, stack: Stack, surroundings: Surroundings, ending: Ending, leaf: Leaf
    ) -> None:
        self.picker = Picker(leaf)
        self.choose = self.picker.choose
        self._choices = surroundings.choices
        self._gate = surroundings.gate
        self.windows = Windows(surroundings.events)
        self.proxying = Proxying(surroundings)
        self.outages = Outages(stack, ending)
        self.restart, self.set_paused = self.outages.restart, self.outages.set_paused
        self.step_cuts: list[StepCut] = []
        self.assertions = 0
        self.steps_taken = 0
        self.stepped: dict[tuple[str, str], bool] = {}
        self.diagnostics: list[Diagnostic] = []
        self._stack = stack
        self._services = surroundings.suite.services.values()
        self._switchboard = surroundings.switchboard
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
        if any(isinstance(rule.action, PowerCut) for rule in rules):
            self.outages.target(service)
            self._stack.injector(service).on_power_cut = partial(self.outages.cut_power, service)
        with self._if_restartable():
            return self.windows.open(SyscallWindow(self._stack.injector(service), rules))

    def crash(self, service: str, lose_unsynced: bool) -> None:
        with self._if_restartable():
            self.outages.crash(service, lose_unsynced)

    def advance_clock(self, service: str, nanoseconds: int) -> None:
        self.outages.target(service).advance_clock(nanoseconds)

    def arm_proxy(self, fault: ProtocolFault | Partition) -> int:
        if isinstance(fault, Partition) and not self._choices.keeps(f"{fault} @window"):
            return 0  # No window has this number.
        with self._if_restartable():
            return self.windows.open(self.proxying.window_for(fault))

    def disarm(self, window: int) -> None:
        self.windows.close(window)

    def release(self, service: str) -> None:
        self._stack.injector(service).release()

    def start_order(self, point: str, branches: int) -> list[int]:
        waiting = list(range(branches))
        if self._gate:
            return waiting  # The gate orders their first steps.
        return [
            waiting.pop(self._choices.pick(point, left)) for left in range(branches, 1, -1)
        ] + waiting

    def branches_changed(self, by: int) -> None:
        if self._gate:
            self._gate.branches_changed(by)

    def leave_unordered(self, service: str) -> None:
        if self._gate:
            self._gate.exempt.add(service)

    def disarm_all(self) -> None:
        if self._gate:
            self._gate.open_for_good()
        self.outages.end()
        self.windows.close_all()

    def events(self, after_seq: int = 0) -> Iterator[Event]:
        self._stack.settle()
        return self._events.read(after_seq)

    def recorded_syscalls(self, service: str) -> frozenset[str]:
        return frozenset(
            syscall
            for window in list(self.windows.all.values())
            if isinstance(window, SyscallWindow) and window.service == service
            for rule in window.rules
            for syscall in rule.syscalls
        )

    def count_assertion(self) -> None:
        self.assertions += 1

    def diagnose(self, diagnostic: Diagnostic) -> None:
        if diagnostic not in self.diagnostics:
            self.diagnostics.append(diagnostic)

    @contextlib.contextmanager
    def _if_restartable(self) -> Iterator[None]:
        try:
            yield
        except FilterTooNarrow as narrow:
            if not self.steps_taken or not any(each.outlives_test for each in self._services):
                raise
            if PROXYING in narrow.syscalls:
                raise SpecError(
                    "the services were not proxied from their start, and the test cannot start "
                    "again: its steps may have changed a service that outlives it",
                    "Write a protocol delay as delay(delay=...).",
                ) from None
            raise SpecError(
                f'the filter of "{narrow.service}" lacks this syscall, and the test cannot start '
                "again: its steps may have changed a service that outlives it",
                f"Add syscalls = {json.dumps(sorted(narrow.syscalls))} to the service.",
            ) from None

    async def _recovery(self) -> None:
        if recovery := self.outages.recovery:
            await asyncio.shield(asyncio.wrap_future(recovery))

    async def _take_step(self, interface: Interface, request: Request) -> StepResult:
        service = interface.service
        target = self._stack.targets[service]
        about = {"target": service, "interface": interface.name, "protocol": interface.protocol}
        if self._gate and self._gate.holds(service):
            turn = asyncio.Event()
            self._gate.hold(service, f"step {request.fields['summary']}", turn.set)
            await turn.wait()
        await self._recovery()
        emit = self._events.emit
        emit("step_send", TEST_DRIVER, about | request.fields, event_type=f"step_send.{service}")
        self._events.link(TEST_DRIVER, service)
        endpoint = target.endpoint(interface.host, interface.port)
        if self._switchboard:
            route = Route(TEST_DRIVER, interface)
            endpoint = replace(
                endpoint, proxy=StepProxy(self._switchboard, route, endpoint.new_socket)
            )
        self.stepped.setdefault((service, interface.name), False)
        result = await request.send(endpoint)
        self.stepped[service, interface.name] |= result.ok and result.status < 400
        await self._recovery()
        # What the services did to produce the answer must come before it in the trace.
        await asyncio.to_thread(self._stack.settle)
        fields = about | request.fields | _describe(result)
        emit("step_recv", TEST_DRIVER, fields, event_type=f"step_recv.{service}", after=[service])
        for cut in self.step_cuts:
            cut.step_ended(self.outages, self._choices)
        await self._recovery()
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
