"""choose, nondet, assume and halt."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from faultbox.model.errors import SpecError
from faultbox.model.leaves import distinct_labels, label_of
from faultbox.model.results import Outcome, TestEnded, Verdict
from faultbox.model.services import Service
from faultbox.spec.calls import Builtin, Call, Context, unwrap

# A spec that has one of these in its text may have tests with several leaves.
SPLITTING_NAMES = frozenset(("choose", "nondet", "assume", "max_fires", "interleavings"))


class _Met(msgspec.Struct):
    names: Counter[str] = msgspec.field(default_factory=Counter)


def split(call: Call, name: str, texts: Sequence[str]) -> tuple[str, int]:
    """The choice's name, numbered if it has been met before, and which option this leaf takes."""
    met = call.context.state(_Met).names
    met[name] += 1
    name = name if met[name] == 1 else f"{name}.{met[name]}"
    driver = call.context.driver
    return name, driver.choose(name, distinct_labels(texts)) if driver else 0


def has_met_a_choice(context: Context) -> bool:
    return bool(context.state(_Met).names)


def _choose(call: Call) -> list[object]:
    name, kind, texts = call.args
    if kind not in ("list", "tuple", "range") or not texts:
        raise SpecError(
            "choose() needs a list of one or more options", 'As in choose("retries", [0, 3]).'
        )
    if not isinstance(name, str) or name != label_of(name) or not name:
        raise SpecError(f"choose(): {name!r} cannot be a name", 'Use letters, digits, "_" and "-".')
    return list(split(call, name, texts))


def _leave_unordered(call: Call) -> None:
    names = [
        unwrap(each, Service, "nondet() takes services, or nothing").name for each in call.args
    ]
    if driver := call.context.driver:
        for name in names:
            driver.leave_unordered(name)


def _halt(call: Call) -> None:
    reason = call.bind("reason").get("reason", str, "") or "halt() was called"
    if call.context.live is None:
        raise SpecError("halt() works only while a test runs", "At the top level, use assume().")
    raise TestEnded(Verdict(Outcome.HALTED, reason, location=call.location))


def _assumed(call: Call) -> None:
    [held] = call.args
    if not isinstance(held, bool):
        raise SpecError(f"an assumption must give True or False, not {held!r}")
    if not held:
        raise TestEnded(
            Verdict(Outcome.HALTED, "an assumption does not hold", location=call.location)
        )


BUILTINS: dict[str, Builtin] = {
    "choose": _choose,
    "halt": _halt,
    "_leave_unordered": _leave_unordered,
    "_assumed": _assumed,
    "_is_top_level": lambda call: call.context.live is None,
}
