"""determinism: the spec's contract."""

from faultbox.model.determinism import Category, Contract
from faultbox.model.errors import SpecError
from faultbox.spec.calls import Builtin, Call, CallArguments

_UNAVAILABLE_LEVELS = ("L2", "L3", "L4", "L5")
_LEVELS = 'Use "L0" or "L1".'


def categories(call: Call, given: CallArguments, keyword: str) -> tuple[Category, ...]:
    return tuple(dict.fromkeys(map(Category.named, given.items(keyword, str))))


def _determinism(call: Call) -> None:
    call.require_top_level()
    if (earlier := call.context.contract).declared:
        raise SpecError(
            f"determinism() was already called at {earlier.location}",
            "A spec has one contract. Merge the two calls.",
        )
    given = call.bind("level", keywords=("strict", "allow", "runtime"))
    level, runtime = given.get("level", str, "L1"), given.get("runtime", str, "default")
    if level in _UNAVAILABLE_LEVELS:
        raise SpecError(f'the determinism level "{level}" is not available', _LEVELS)
    if level not in ("L0", "L1"):
        raise SpecError(f'"{level}" is not a determinism level', _LEVELS)
    if runtime != "default":
        raise SpecError(
            f'the runtime "{runtime}" is not available', 'Remove runtime=, or use "default".'
        )
    if level == "L0":
        for keyword in filter(given.has, ("strict", "allow")):
            raise SpecError(
                f'{keyword}= has no effect at level "L0", which detects no leaks',
                f'Remove {keyword}=, or use "L1".',
            )
        contract = Contract("L0", strict=False, declared=True, location=call.location)
    else:
        strict, allow = given.get("strict", bool, True), categories(call, given, "allow")
        contract = Contract("L1", strict, allow, declared=True, location=call.location)
    call.context.contract = contract


BUILTINS: dict[str, Builtin] = {"determinism": _determinism}
