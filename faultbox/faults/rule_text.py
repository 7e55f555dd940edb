"""Rules as `faultbox run --fault` spells them: `write=EIO:20%:*.log:nth=3`."""

import re
from typing import Any

from msgspec.structs import replace

from faultbox.faults.rules import syscall_rule, unbound_rule
from faultbox.model.errors import SpecError, UsageError
from faultbox.model.quantities import parse_duration, parse_probability
from faultbox.model.rules import Action, Delay, Deny, Short, SyscallRule

_FORMS = "Write it like write=EIO:20%, fsync=EIO:*.log:nth=3 or connect=delay:200ms:100%."
_PROBABILITY = re.compile(r".*%|[-\d.]+")
_COUNT = re.compile(r"(nth|after)=(.*)")


def parse_rule(text: str) -> SyscallRule:
    try:
        keyword, _, rest = text.strip().partition("=")
        if not keyword or not rest:
            raise SpecError("it needs a syscall and an action")
        parts = rest.split(":")
        unbound = unbound_rule(_take_action(parts))
        return syscall_rule(keyword, replace(unbound, **_options(parts)), {})
    except SpecError as error:
        raise UsageError(f'--fault "{text}": {error.message}', error.suggestion or _FORMS) from None


def _take_action(parts: list[str]) -> Action:
    name = parts.pop(0)
    if name not in ("delay", "short"):
        return Deny(name.upper())
    if not parts:
        raise SpecError(f"{name} needs a value")
    value = parts.pop(0)
    return Delay(parse_duration(value)) if name == "delay" else Short(_whole_number(value))


def _options(parts: list[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if parts and _PROBABILITY.fullmatch(parts[0]):
        options["probability"] = parse_probability(parts.pop(0))
    while parts and (count := _COUNT.fullmatch(parts[-1])):
        if count[1] in options:
            raise SpecError(f"{count[1]}= is given twice")
        options[count[1]] = _whole_number(count[2])
        parts.pop()
    if any(_COUNT.fullmatch(part) or part.endswith("%") for part in parts):
        raise SpecError("the order is action, probability, glob, then nth= or after=")
    if parts:
        # A glob may hold colons, as socket:* does.
        options["path"] = ":".join(parts)
    return options


def _whole_number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise SpecError(f'"{text}" is not a whole number')
    return int(text)
