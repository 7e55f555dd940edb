"""The examples, run as their readers would run them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, need_program


def run(*command, cwd, **variables):
    # As in an activated environment, so that the services' `python3` is this one.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)} | variables
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=120
    )


def results(example, cwd, status, **variables):
    spec = ROOT / "examples" / example / "faultbox.star"
    flags = ("--require-faults", "--no-bundle", "--format", "json")
    done = run(sys.executable, "-m", "faultbox", "test", spec, *flags, cwd=cwd, **variables)
    assert done.returncode == status, done.stderr
    return {test["name"]: test for test in json.loads(done.stdout)["tests"]}


@pytest.mark.parametrize(
    ("example", "program", "count"), [("redis", "redis-server", 2), ("sqlite", sys.executable, 3)]
)
def test_a_real_server_behaves_as_its_spec_says(tmp_path, example, program, count):
    need_program(program)
    tests = results(example, tmp_path, status=0).values()
    assert [test["result"] for test in tests] == ["pass"] * count
    assert all(test["faults"][0]["hits"] > 0 for test in tests)


@pytest.mark.parametrize(
    ("ledger", "status", "result"), [("ledger.py", 2, "fail"), ("ledger_fixed.py", 0, "pass")]
)
def test_only_the_fault_tells_the_ledgers_apart(tmp_path, ledger, status, result):
    tests = results("demo", tmp_path, status, LEDGER=ledger)
    assert {name: test["result"] for name, test in tests.items()} == {
        "test_entry_is_stored": "pass",
        "test_failed_fsync_is_not_acknowledged": result,
    }


def test_the_demo(tmp_path):
    done = run(ROOT / "scripts" / "demo", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "fail_reproduced" in done.stdout
    assert list(tmp_path.iterdir()) == []


def test_the_demo_fails_when_the_bug_is_not_found(tmp_path):
    (tmp_path / "faultbox").write_text("#!/bin/sh\n")
    (tmp_path / "faultbox").chmod(0o755)
    done = run(ROOT / "scripts" / "demo", cwd=tmp_path, PATH=f"{tmp_path}:{os.defpath}")
    assert done.returncode == 1
    assert "exited with 0, not 2" in done.stderr
