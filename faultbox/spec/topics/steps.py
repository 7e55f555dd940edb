"""Steps, which talk to a service, and sleep."""

from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from faultbox.model.errors import SpecError
from faultbox.model.quantities import parse_seconds
from faultbox.model.services import Interface, Service
from faultbox.model.steps import StepResult
from faultbox.protocols import protocol
from faultbox.spec.calls import Builtin, Call
from faultbox.spec.values import Method, Ref, Struct, clean, json_or, portable
from faultbox.spec.waiting import Wait


class StepDefaults(msgspec.Struct):
    # For a step that gives none. None leaves it to the protocol.
    timeout: str | None = None


def step_methods(target: Ref, interfaces: Iterable[Interface]) -> dict[str, object]:
    steps = [step for interface in interfaces for step in protocol(interface.protocol).steps]
    return {step: Method("_step", (target, step)) for step in steps}


def _step(call: Call) -> Wait:
    target, name, *positional = call.args
    live = replace(call, name=name).live
    if positional:
        raise SpecError(
            f"{name}() takes only keywords", "Name each argument, as in path=, key= or data=."
        )
    for keyword, value in call.kwargs.items():
        try:
            portable(value)
        except ValueError as error:
            raise SpecError(f"{name}(): {keyword}= cannot be sent: {error}") from None
    if (timeout := call.context.state(StepDefaults).timeout) and call.kwargs.get("timeout") is None:
        call.kwargs["timeout"] = timeout
    return Wait(live.step(_interface_of(target.value, name), name, call.kwargs), _result)


def _interface_of(target: Service | Interface, step: str) -> Interface:
    if isinstance(target, Interface):
        return target
    if len(target.interfaces) > 1:
        raise SpecError(
            f'the service "{target.name}" has several interfaces',
            f"Name one before .{step}(): {', '.join(each.name for each in target.interfaces)}.",
        )
    return target.interfaces[0]


def _result(result: StepResult) -> Struct | str:
    if result.bare:
        return clean(result.body)
    return Struct(
        {
            "ok": result.ok,
            "status": result.status,
            "body": clean(result.body),
            "data": json_or(result.body, None),
            "error": clean(result.error),
            "headers": portable(result.headers),
            "duration_ms": result.duration_ms,
        }
    )


def _sleep(call: Call) -> Wait:
    return Wait(call.live.sleep(parse_seconds(call.bind("duration").required("duration", object))))


BUILTINS: dict[str, Builtin] = {"_step": _step, "sleep": _sleep}
