"""A service's output, on its way to events and into the bundle."""

import json
import re

import pytest

from faultbox.targets.output import HEAD_BYTES, TAIL_BYTES
from tests.targets.server import members, printed, server

SECRET = "hunter2-correct-horse-battery"


def holding(text, run):
    files = members(printed(run, "Bundle")) | {"stdout": run.stdout.encode()}
    files["stderr"] = run.stderr.encode()
    return sorted(name for name, content in files.items() if text.encode() in content)


def test_decoders_turn_lines_into_events(project, programs):
    body = r"""
    def test_lines():
        db.send(data='say {"level": "warn", "disk": {"free": 3}}')
        db.send(data="say {broken")
        db.send(data='complain level=error msg="disk is full"')
        web.send(data="say GET /café 503")
        assert_eq(events(service="db", level="warn")[0].data["disk"]["free"], 3)
    """
    both = 'observe.stdout(decoder=decoder("json")), observe.stderr(decoder=decoder("logfmt"))'
    regex = 'observe.stdout(decoder=decoder("regex", pattern="(?P<url>/.*) (?P<status>[0-9]+)"))'
    spec = server(programs, extra=f"observe=[{both}]")
    spec += server(programs, body, name="web", extra=f"observe=[{regex}]")
    run = project.run_spec(spec).expect(0)
    warning, broken, request = run.events("stdout")
    assert (warning["level"], json.loads(warning["disk"])) == ("warn", {"free": 3})
    assert broken == {"line": "{broken"}
    assert (request["url"], request["status"]) == ("/café", "503")
    assert [each["msg"] for each in run.events("stderr")] == ["disk is full"]


def test_a_long_log_keeps_its_start_and_end(project, programs):
    body = 'def test_flood():\n    assert_eq(db.send(data="flood 5000"), "ok")\n'
    run = project.run_spec(server(programs, body)).expect(0)
    log = members(printed(run, "Bundle"))["services/test_flood/db.stdout"]
    whole = b"".join(b"%01023d\n" % number for number in range(5000, 0, -1))
    head, cut, tail = re.split(rb"\n\[faultbox: (\d+) bytes left out here\]\n", log)
    assert head == whole[:HEAD_BYTES] and tail == whole[-TAIL_BYTES:]
    assert int(cut) == len(whole) - len(head) - len(tail)


def test_a_secret_is_masked_everywhere_and_read_again_at_replay(project, programs):
    body = """
    def test_leaks():
        db.send(data="tell API_TOKEN")
        assert_eq(db.send(data="env API_TOKEN"), "other")
    """
    extra = 'env={"API_TOKEN": getenv("API_TOKEN")}, observe=[observe.stdout()]'
    spec, env = server(programs, body, extra=extra), {"API_TOKEN": SECRET}
    run = project.run_spec(spec, "--output", "trace.json", env=env).expect(2)
    assert holding(SECRET, run) == []
    assert run.events("stdout") == [{"line": "[masked]"}]
    assert (project.folder / "trace.json").read_text() == run.stdout
    bundle = printed(run, "Bundle")
    assert "fail_reproduced" in project.faultbox("replay", bundle, env=env).expect(2).stderr
    absent = project.faultbox("replay", bundle).expect(1).stderr
    assert "inconclusive_env_error" in absent and "API_TOKEN" in absent
    plain = project.run_spec(spec, "--no-redact", env=env).expect(2)
    assert {"trace.json", "services/test_leaks/db.stdout"} <= set(holding(SECRET, plain))


@pytest.mark.parametrize(
    ("extra", "statement"),
    [
        pytest.param("", 'db.send(data="tell API_TOKEN")', id="inherited from the host"),
        pytest.param(
            'env={"API_TOKEN": getenv("API_TOKEN")}',
            'assert_eq("x" * 175 + db.send(data="env API_TOKEN") + "x" * 99, "")',
            id="cut by a shortened message",
        ),
    ],
)
def test_no_part_of_a_secret_reaches_the_bundle(project, programs, extra, statement):
    spec = server(programs, f'def test_leaks():\n    {statement}\n    fail("end")\n', extra=extra)
    run = project.run_spec(spec, env={"API_TOKEN": SECRET}).expect(2)
    assert holding(SECRET[:12], run) == []
