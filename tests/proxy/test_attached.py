"""Protocol faults on callers that Faultbox did not start."""

import signal
import subprocess

import pytest

from faultbox.linux.shim_link import shim_path
from tests.harness import FAULTBOX
from tests.leaks.specs import detection
from tests.proxy.peers import HELPERS, ask, running
from tests.support import need_root, wait_until


@pytest.fixture(params=["unmodified", "wrapped"])
def stack(request):
    need_root()
    wrapper = [shim_path(), "--"] if request.param == "wrapped" else []
    with running() as db, running(*wrapper) as api:
        spec = HELPERS + "".join(
            f'{name} = service("{name}", interface("main", "tcp", {port}), attach=True)\n'
            for name, port in (("db", db), ("api", api))
        )
        yield spec, api, f"127.0.0.1:{db}"


def test_a_new_connection_is_proxied(project, stack):
    spec, api, db = stack
    body = """
def test_it():
    ask(api, "open", at(db))
    assert_eq(ask(api, "say", 5), "hi")
    assert_eq(fault(db.main, drop(), run=lambda: ask(api, "say", 5)), "ECONNRESET")
"""
    project.run_spec(spec + body).expect(0)
    assert ask(api, f"call {db}") == "hi"


def test_an_older_connection_is_counted_or_ended(project, stack):
    spec, api, db = stack
    body = """
def test_it():
    assert_eq(fault(db.main, drop(), reconnect=%s, run=lambda: ask(api, "say", 5)), "%s")
"""
    ask(api, f"open {db}")
    reason = project.run_spec(spec + body % (False, "hi")).expect(3).test()["reason"]
    assert reason.startswith('1 connection(s) from "api" to db.main are older')
    project.run_spec(spec + body % (True, "EPIPE")).expect(0)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda each: each.name)
def test_the_promise_covers_redirects(project, stack, number):
    spec, api, db = stack
    body = """
def test_it():
    ask(api, "open", at(db))
    fault_start(db.main, blackhole())
    print("armed")
    sleep("20s")
"""
    project.write("faultbox.star", spec + body)
    command = [*FAULTBOX, "test", "--no-bundle"]
    with subprocess.Popen(command, cwd=project.folder, stderr=subprocess.PIPE, text=True) as run:
        try:
            assert any("armed" in line for line in run.stderr)
            assert ask(api, "say 0.1") == "silence"
            run.send_signal(number)
            # The peer's own two-second timeout would answer "silence".
            assert ask(api, "listen 2") in ("ECONNRESET", "closed")
            wait_until(lambda: ask(api, f"call {db}") == "hi", "a direct connection", timeout=2)
        finally:
            run.kill()


@pytest.mark.parametrize(
    ("contract", "state"),
    [('determinism(allow=["clock", "rand"])', "patched"), ("", "unpatched")],
)
def test_a_proxied_service_has_the_vdso_that_the_bundle_says(project, stack, contract, state):
    spec, _, _ = stack
    body = """
def test_it():
    assert_eq(fault(db.main, drop(), run=lambda: ask(api, "call", at(db))), "ECONNRESET")
"""
    project.run_spec(spec + contract + body, "--bundle", "run.fb").expect(0)
    seen = detection(project.folder / "run.fb")
    assert seen["attached_vdso"] == {"db": state, "api": state} and "vdso" not in seen
    assert [gap.partition(":")[0] for gap in seen["gaps"]] == ([] if contract else ["db", "api"])
