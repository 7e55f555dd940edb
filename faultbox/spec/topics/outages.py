"""crash, restart, pause, clock and advance_clock."""

from datetime import datetime

from faultbox.model.errors import SpecError
from faultbox.model.quantities import SECOND, parse_duration
from faultbox.model.services import LATEST_TIME, ClockSetting, Service
from faultbox.model.sources import Container, Program
from faultbox.spec.calls import Builtin, Call, CallArguments, unwrap
from faultbox.spec.values import Ref
from faultbox.spec.waiting import Wait

_LARGEST_OFFSET = 50 * 365 * 86400 * SECOND


def started_by_us(call: Call, value: object) -> Service:
    service = unwrap(value, Service, f"{call.name}() needs a service first")
    if not isinstance(service.source, Program | Container):
        raise SpecError(
            f'{call.name}() needs a program or a container, and "{service.name}" is neither'
        )
    return service


def _crash(call: Call) -> None:
    given = call.bind("service", keywords=("lose_unsynced",))
    service, lose = (
        started_by_us(call, given.raw("service")),
        given.get("lose_unsynced", bool, False),
    )
    if lose and not service.seccomp:
        raise SpecError(f'what "{service.name}" has synced is not known: it has seccomp=False')
    call.live.crash(service.name, lose)


def _restart(call: Call) -> Wait:
    return Wait(call.live.restart(started_by_us(call, call.bind("service").raw("service")).name))


def _pause(call: Call) -> None:
    given = call.bind("service", "run")
    service = started_by_us(call, given.raw("service"))
    if given.function("run") is None:
        raise SpecError("pause() needs run=, the function to call meanwhile")
    call.live.set_paused(service.name, True)


def _continue(call: Call) -> None:
    call.live.set_paused(started_by_us(call, call.args[0]).name, False)


def _clock(call: Call) -> Ref:
    given = call.bind(keywords=("start", "offset", "frozen"))
    if given.has("start") and given.has("offset"):
        raise SpecError("clock() takes start= or offset=, not both")
    text = given.get("offset", str, "0").strip()
    offset = parse_duration(text.removeprefix("-").removeprefix("+")) * (
        -1 if text[:1] == "-" else 1
    )
    if abs(offset) > _LARGEST_OFFSET:
        raise SpecError("clock(): offset= is more than 50 years", "Give a date as start=.")
    setting = ClockSetting(_start(given), offset, given.get("frozen", bool, False))
    return call.context.refs.add(setting, "clock(...)")


def _start(given: CallArguments) -> int | None:
    if (text := given.optional("start", str)) is None:
        return None
    hint = 'Write it with its time zone, like "2030-01-01T00:00:00Z".'
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        raise SpecError(f'clock(): "{text}" is not a time', hint) from None
    if moment.tzinfo is None:
        raise SpecError(f'clock(): "{text}" has no time zone', hint)
    start = int(moment.replace(microsecond=0).timestamp()) * SECOND + moment.microsecond * 1000
    if not 0 <= start <= LATEST_TIME:
        raise SpecError(f'clock(): "{text}" is not between the years 1970 and 2261')
    return start


def _advance_clock(call: Call) -> None:
    given = call.bind("service", "duration")
    service = started_by_us(call, given.raw("service"))
    if not service.clock:
        raise SpecError(f'"{service.name}" runs on the real clock', "Give it clock=clock().")
    call.live.advance_clock(service.name, parse_duration(given.required("duration", object)))


BUILTINS: dict[str, Builtin] = {
    "crash": _crash,
    "restart": _restart,
    "pause": _pause,
    "_continue": _continue,
    "clock": _clock,
    "advance_clock": _advance_clock,
}
