"""assert_true, assert_eq and fail. Starlark compares the values, and only the outcome crosses."""

from typing import NoReturn

from faultbox.model.arguments import Arguments
from faultbox.model.errors import SpecError
from faultbox.model.results import Assertion, Outcome, TestEnded, Verdict
from faultbox.spec.calls import Builtin, Call

_LONGEST_IN_REASON = 200
_LONGEST_VALUE = 10_000


def fail_test(call: Call, assertion: Assertion) -> NoReturn:
    reason = assertion.message
    raise TestEnded(Verdict(Outcome.FAILED, reason, "assertion", call.location, assertion))


def _assert_true(call: Call) -> None:
    Arguments(call.name, call.kwargs, ("cond", "message"))
    held, message, kind, shown = call.args
    if kind == "function":
        raise SpecError("assert_true() was given a function, which is always true", "Call it.")
    call.live.count_assertion()
    if not held:
        message = message or f"assert_true failed: the condition is {shown}"
        fail_test(call, Assertion(call.name, message, "True", shown))


def _assert_eq(call: Call) -> None:
    Arguments(call.name, call.kwargs, ("a", "b", "message"))
    held, message, *sides = call.args
    call.live.count_assertion()
    if not held:
        message = message or f"assert_eq failed: {' != '.join(_brief(*side) for side in sides)}"
        actual, expected = (_cut(shown, _LONGEST_VALUE) for _, shown in sides)
        fail_test(call, Assertion(call.name, message, expected, actual))


def _fail(call: Call) -> None:
    message = call.bind("message", keywords=("sep",)).get("message", str, "") or "fail() was called"
    if call.context.live is None:
        raise SpecError(message)
    fail_test(call, Assertion(call.name, message))


def _brief(kind: str, shown: str) -> str:
    # Events and step results hold times, and a reason must be the same in every run.
    if kind != "string" and "struct(" in shown:
        return "a struct" if kind == "struct" else f"a {kind} with structs in it"
    return _cut(shown, _LONGEST_IN_REASON)


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}..."


BUILTINS: dict[str, Builtin] = {"assert_true": _assert_true, "assert_eq": _assert_eq, "fail": _fail}
