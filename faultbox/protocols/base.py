"""What every protocol shares: checking a step's arguments, its timeout and its failures."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from faultbox.model.arguments import Arguments
from faultbox.model.errors import SpecError, did_you_mean
from faultbox.model.quantities import format_seconds, parse_seconds
from faultbox.model.steps import StepResult
from faultbox.protocols.connection import ExchangeError
from faultbox.protocols.endpoint import Endpoint

DEFAULT_STEP_TIMEOUT = 10.0
PROBE_TIMEOUT = 5.0
_SUMMARY_LENGTH = 80

# Talks to the service once, and raises ExchangeError when no answer comes.
Exchange = Callable[[Endpoint], Awaitable[StepResult]]


class Call(msgspec.Struct, frozen=True):
    """A step whose arguments have been checked."""

    exchange: Exchange
    summary: str
    fields: Mapping[str, str]


class Step(msgspec.Struct, frozen=True):
    # Without `timeout`, which every step takes.
    keywords: tuple[str, ...]
    build: Callable[[Arguments], Call]


class Request(msgspec.Struct, frozen=True):
    # For the step_send event.
    fields: dict[str, str]
    exchange: Exchange
    timeout: float

    async def send(self, endpoint: Endpoint) -> StepResult:
        return await attempt(self.exchange, endpoint, self.timeout)


class Protocol(msgspec.Struct, frozen=True):
    name: str
    steps: Mapping[str, Step]
    # An exchange that changes nothing, and is ok once the service can do its work.
    greeting: Exchange

    def prepare(self, step: str, arguments: Mapping[str, Any]) -> Request:
        if step not in self.steps:
            raise SpecError(
                f'the protocol "{self.name}" has no step "{step}"', did_you_mean(step, self.steps)
            )
        checked = Arguments(step, arguments, (*self.steps[step].keywords, "timeout"))
        timeout = DEFAULT_STEP_TIMEOUT
        if checked.has("timeout"):
            timeout = parse_seconds(checked.raw("timeout"))
        if timeout == 0:
            raise SpecError(f"{step}(): timeout= must be more than zero")
        call = self.steps[step].build(checked)
        fields = {"method": step, **call.fields, "summary": _one_line(call.summary)}
        return Request(fields, call.exchange, timeout)

    async def probe(self, endpoint: Endpoint) -> str:
        """Empty when the service is ready; otherwise why it is not."""
        return (await attempt(self.greeting, endpoint, PROBE_TIMEOUT)).error


async def attempt(exchange: Exchange, endpoint: Endpoint, timeout: float) -> StepResult:
    """Runs an exchange, and turns its failure into a result."""
    started = time.monotonic_ns()
    try:
        async with asyncio.timeout(timeout):
            result = await exchange(endpoint)
    except TimeoutError:
        result = StepResult(ok=False, error=f"timeout: no answer within {format_seconds(timeout)}")
    except ExchangeError as error:
        result = StepResult(ok=False, error=str(error))
    return replace(result, duration_ms=(time.monotonic_ns() - started) // 1_000_000)


def _one_line(text: str) -> str:
    shown = "".join(char if char.isprintable() else " " for char in text[:_SUMMARY_LENGTH]).strip()
    return f"{shown}..." if len(text) > _SUMMARY_LENGTH else shown
