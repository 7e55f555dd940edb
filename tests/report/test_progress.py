"""What a run prints for people."""

import os
import pty
import re
import subprocess

import pytest

from tests.harness import FAULTBOX
from tests.support import need_namespaces
from tests.targets.server import FAILS, PASSES, printed, server


def test_a_failure_shows_its_line_its_faults_and_how_to_replay(project, programs):
    project.write("faultbox.star", server(programs, FAILS + PASSES))
    run = project.faultbox("test", "--seed", 7).expect(2)
    assert run.stdout == ""
    headings = re.findall(r"^--- (\w+): (\w+) \(\d+ms, seed=7\) ---$", run.stderr, re.M)
    assert headings == [("PASS", "test_ping"), ("FAIL", "test_save")]
    assert re.search(r"faultbox\.star:5: .*Input/output error", run.stderr)
    assert "db write=deny(EIO) path=journal hit 1 of 1" in run.stderr
    assert "\n1 passed, 1 failed\n" in run.stderr and "Zero-traffic" not in run.stderr
    bundle = printed(run, "Bundle")
    assert printed(run, "Replay") == f"faultbox replay {bundle} --test test_save --seed 7"


def test_rules_that_matched_nothing_are_listed_and_can_fail_the_test(project, programs):
    body = """
    def test_idle():
        fault(db, sendto=deny("EIO"), run=lambda: db.send(data="ping"))

    def test_late():
        fault(db, write=deny("EIO", path="journal", nth=2), run=lambda: db.send(data="save"))
    """
    run = project.run_spec(server(programs, body)).expect(0)
    block = "Zero-traffic faults (1): rule installed, matched no syscalls\n"
    assert block + "  test_idle — db.sendto (deny)\n" in run.stderr
    assert "called write once instead" in run.stderr
    assert len(run.events("fault_zero_traffic", "test_idle")) == 1
    for test in run.trace["tests"]:
        assert {"FAULT_NOT_FIRED", "TEST_NO_ASSERTIONS"} <= {d["code"] for d in test["diagnostics"]}
    assert "0 passed, 2 failed" in project.faultbox("test", "--require-faults").expect(2).stderr


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_only_our_own_escapes_reach_a_terminal(project, no_color, coloured):
    project.write("faultbox.star", 'def test_a():\n    fail("\\x1b[2J wiped")\n')
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        env = {**os.environ, "NO_COLOR": no_color}
        subprocess.run(
            [*FAULTBOX, "test"], cwd=project.folder, env=env, stderr=terminal, timeout=60
        )
        shown = b""
        while b"Bundle:" not in shown:
            shown += screen.read(4096)
    assert (b"\x1b" in shown) is coloured
    assert rb"\x1b[2J wiped" in shown and b"\x1b[2J" not in shown


def screen_of(output):
    """What a terminal shows in the end."""
    lines = []
    for written in output.decode().split("\n"):
        line = ""
        for piece in written.split("\r"):
            line = piece + line[len(piece) :]
        lines.append(line.rstrip())
    return lines


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_a_long_run_shows_live_progress_and_wipes_it(project, jobs):
    if jobs != "1":
        need_namespaces()
    project.write("faultbox.star", 'def test_a():\n    fail("no")\ndef test_b():\n    sleep("25s")')
    ours, theirs = pty.openpty()
    env = {**os.environ, "NO_COLOR": "1", "TERM": "xterm"}
    command = [*FAULTBOX, "test", "--jobs", jobs]
    with (
        open(ours, "rb", buffering=0) as screen,
        subprocess.Popen(command, cwd=project.folder, env=env, stderr=theirs) as process,
    ):
        os.close(theirs)
        shown = b""
        while b"Running: 1 of 2 done, 1 failed, 0:" not in shown:
            shown += screen.read(4096)
        process.terminate()
        while b"Bundle:" not in shown:
            shown += screen.read(4096)
    lines = screen_of(shown)
    assert b"\x1b" not in shown and not [line for line in lines if "done" in line]
    assert "0 passed, 1 failed, 1 inconclusive" in lines


def test_a_pipe_gets_no_live_progress(project):
    run = project.run_spec('def test_a():\n    sleep("1200ms")').expect(0)
    assert "Running" not in run.stderr
