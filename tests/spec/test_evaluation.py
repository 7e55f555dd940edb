import gc
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from faultbox.model.errors import InjectionError, Location, SpecError
from faultbox.model.results import Outcome, TestEnded, Verdict

TIMED_OUT = Verdict(Outcome.INCONCLUSIVE, "timed out", "timeout")
CALLBACKS = """\
    seen = []
    def test_a_body():
        sleep("1h")
        assert_eq(seen, [1, 2])
    def test_b_callback(n=0):
        seen.append(n)
        return {"share": 10 // n}
    def test_c_sleeper():
        sleep("1s")
        return "woke"
    """


def test_each_evaluation_is_fresh_and_prints_only_from_tests(load, write, live, capsys):
    write("data.json", "[]")
    spec = load("""\
        print("top")
        seen = load_json("data.json")
        def test_it():
            seen.append(1)
            print(seen)
        """)
    write("data.json", "[9]")
    for _ in range(2):
        spec.evaluate(live).call(spec.suite.tests[0].body)
    assert capsys.readouterr().err == "top\n[1]\n[1]\n"


def test_runtime_error(run):
    verdict = run("x = {}\nfault(db, write=allow(), run=lambda:\n  x['k'])")
    assert (verdict.outcome, verdict.location) == (Outcome.ERRORED, Location("faultbox.star", 5))
    assert verdict.reason == 'Key `"k"` was not found'


@pytest.mark.parametrize("through_future", [False, True])
@pytest.mark.parametrize("error", [InjectionError("lost"), KeyboardInterrupt(), KeyError("x")])
def test_exceptions_from_live_pass_through(run, live, error, through_future):
    def on_sleep():
        if not through_future:
            raise error
        future = Future()
        future.set_exception(error)
        return future

    live.on_sleep = on_sleep
    with pytest.raises(type(error)) as caught:
        run('sleep("1s")')
    assert caught.value is error


def test_spec_error_from_live(run, live):
    def on_sleep():
        raise SpecError("bad\nstep", "Fix it.")

    live.on_sleep = on_sleep
    location = Location("faultbox.star", 3)
    assert run('sleep("1s")') == Verdict(Outcome.ERRORED, "bad step. Fix it.", "error", location)


def test_the_end_interrupts_a_wait(run, live):
    pending = Future()

    def on_sleep():
        threading.Timer(0.01, live.ended.set_result, [TIMED_OUT]).start()
        return pending

    live.on_sleep = on_sleep
    verdict = run('x = 1\nsleep("1h")')
    assert (verdict.reason, verdict.location.line, pending.cancelled()) == ("timed out", 4, True)


def test_the_end_interrupts_an_endless_loop(run, live):
    live.count_assertion = threading.Timer(0.02, live.ended.set_result, [TIMED_OUT]).start
    verdict = run("""
        assert_true(True)
        for i in range(2000000000):
            for j in range(2000000000): pass
        """)
    assert verdict.outcome is Outcome.INCONCLUSIVE
    assert verdict.location.line in (3, 4, 5)


def test_a_body_that_returns_after_the_end_does_not_pass(run, live):
    live.count_assertion = lambda: live.ended.set_result(TIMED_OUT)
    assert run("assert_true(True)") == TIMED_OUT


@pytest.fixture
def sleeping(load, live):
    """An evaluation whose body sleeps on another thread, until `sleeps[0]` is done."""
    spec = load(CALLBACKS)
    body, *callbacks = (test.body for test in spec.suite.tests)
    evaluation = spec.evaluate(live)
    sleeps = [Future(), Future()]
    live.on_sleep = iter(sleeps).__next__
    with ThreadPoolExecutor(1) as pool:
        yield evaluation, pool.submit(evaluation.call, body), sleeps, *callbacks
        live.ended.set_result(TIMED_OUT)


def test_callbacks_run_while_the_body_waits(sleeping):
    evaluation, body, sleeps, callback, sleeper = sleeping
    assert evaluation.post(callback, 1).result(20) == {"share": 10}
    nested = evaluation.post(sleeper)
    assert evaluation.post(callback, 2).result(20) == {"share": 5}
    sleeps[1].set_result(None)
    assert nested.result(20) == "woke"
    assert not body.done()
    sleeps[0].set_result(None)
    assert body.result(20) is None


def test_an_error_in_a_callback_ends_the_test(sleeping):
    evaluation, body, sleeps, callback, _ = sleeping
    error = evaluation.post(callback, 0).exception(20)
    assert body.exception(20) is error
    assert isinstance(error, TestEnded)
    assert (error.verdict.outcome, error.verdict.location.line) == (Outcome.ERRORED, 7)
    assert sleeps[0].cancelled()


def test_posts_are_served_as_a_call_returns_or_cancelled_by_close(load, live):
    spec = load("def test_it(n=0): return n + 1")
    evaluation, callback = spec.evaluate(live), spec.suite.tests[0].body
    early = evaluation.post(callback, 1)
    evaluation.call(callback)
    late = evaluation.post(callback)
    evaluation.close()
    assert early.result(0) == 2
    assert late.cancelled()
    assert evaluation.post(callback).cancelled()


@pytest.mark.parametrize("body", ["assert_eq(1, 2)", "1 // 0", "sleep('1s'); fail()"])
def test_an_evaluation_is_freed_even_when_its_live_holds_it(load, new_live, body):
    spec = load(f"def test_it(): {body}")
    live = new_live()
    live.evaluation = spec.evaluate(live)
    with pytest.raises(TestEnded):
        live.evaluation.call(spec.suite.tests[0].body)
    watched = weakref.ref(live)
    del live
    gc.collect()
    assert watched() is None
