"""What `expect=` makes of a scenario's result, and how far a test has got towards checking it."""

from enum import StrEnum
from typing import Any, NoReturn

import msgspec
from msgspec.structs import replace

from faultbox.model.errors import SpecError
from faultbox.model.live import Live
from faultbox.model.results import Assertion, Outcome, TestEnded, Verdict
from faultbox.model.suite import TestCase
from faultbox.spec.calls import Builtin, Call
from faultbox.spec.topics.steps import StepDefaults

# A step's timeout while a hang is awaited: the test's own must come first.
_PATIENCE = "8760h"
_SERVER_ERROR = 500


class Stage(StrEnum):
    SETUP = "setup"
    SCENARIO = "scenario"
    EXPECT = "expect"
    # Also the stage of a test that has no function to check its result.
    CHECKED = "checked"


class Progress(msgspec.Struct):
    stage: Stage = Stage.CHECKED


def as_expected(verdict: Verdict, test: TestCase, live: Live, stage: Stage) -> Verdict:
    """What the end of a body means, given the stage at which it came."""
    # A longer reason than the timeout's own names an eventually() that never held.
    timed_out = verdict.failure_type == "timeout" and verdict.reason == live.ended.result().reason
    if test.expects_hang and stage is Stage.SCENARIO and timed_out:
        live.count_assertion()
        return Verdict(Outcome.PASSED)
    if verdict.outcome is Outcome.PASSED and stage is not Stage.CHECKED:
        reason = "the test ended before its expect= had checked the result"
        return Verdict(Outcome.INCONCLUSIVE, reason, "error", test.location)
    failed = verdict.assertion
    if stage is Stage.EXPECT and failed and failed.func.startswith(("assert_", "expect", "fail")):
        location = verdict.location or test.location
        return replace(verdict, outcome=Outcome.EXPECTATION_VIOLATED, location=location)
    return verdict


def _enter_stage(call: Call) -> None:
    name, expects_hang = call.args
    stage = call.context.state(Progress).stage = Stage(name)
    awaits_hang = expects_hang and stage is Stage.SCENARIO
    call.context.state(StepDefaults).timeout = _PATIENCE if awaits_hang else None


def _violated(call: Call, func: str, message: str, expected: str, actual: str) -> NoReturn:
    failed = Assertion(func, message, expected, actual)
    verdict = Verdict(Outcome.EXPECTATION_VIOLATED, message, "assertion", call.location, failed)
    raise TestEnded(verdict)


def _check_answer(call: Call) -> None:
    kind, held, shown = call.args
    if kind == "function":
        raise SpecError(
            "expect= returned a function, which checks nothing",
            "Give that function itself as expect=.",
        )
    call.live.count_assertion()
    if not held:
        _violated(call, "expect", f"expect= returned {shown}", "True", shown)


def _not_hung(call: Call) -> None:
    call.live.count_assertion()
    _violated(call, "expect_hang", "expected a hang, but the scenario returned", "", "")


def _error_in(result: dict[str, Any]) -> str:
    status = result.get("status")
    if isinstance(status, int) and status >= _SERVER_ERROR:
        return f"status {status}"
    return "" if result.get("ok", True) else "a failed step"


def _results(call: Call, func: str, expected: str, results: list[Any]) -> list[dict[str, Any]]:
    """A scenario may return several, as `parallel` does."""
    call.live.count_assertion()
    for result in results or ["an empty list"]:
        if not isinstance(result, dict):
            message = f"expected {expected}, but the scenario returned {result}"
            _violated(call, func, message, expected, str(result))
    return results


def _expect_success(call: Call) -> None:
    for result in _results(call, "expect_success", "success", call.args):
        if error := _error_in(result):
            actual = str(result.get("error") or error)
            _violated(call, "expect_success", f"expected success, got {error}", "success", actual)


def _error_limit(call: Call) -> int:
    limit = call.bind("ms").required("ms", int)
    if limit <= 0:
        raise SpecError("expect_error_within(): ms= must be more than zero")
    return limit


def _expect_error(call: Call) -> None:
    limit, *results = call.args
    func, expected = "expect_error_within", f"an error within {limit}ms"
    for result in _results(call, func, expected, results):
        if not _error_in(result):
            actual = f"status {result['status']}" if result.get("status") else "an answer"
            _violated(call, func, f"expected {expected}, got {actual}", expected, actual)
        took = result.get("duration_ms")
        if not isinstance(took, int):
            raise SpecError(
                "expect_error_within() cannot time a result that has no duration_ms",
                "Return the step's own result from the scenario.",
            )
        if took > limit:
            message = f"expected {expected}, but it came later"
            _violated(call, func, message, expected, f"one after {took}ms")


BUILTINS: dict[str, Builtin] = {
    "expect_error_within": _error_limit,
    "_expect_success": _expect_success,
    "_expect_error": _expect_error,
    "_not_hung": _not_hung,
    "_check_answer": _check_answer,
    "_enter_stage": _enter_stage,
}
