"""Runs the real command on a spec, and builds the programs in tests/programs."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tests.support import ROOT, need_descriptors, need_namespaces, need_program

PROGRAMS = ROOT / "tests" / "programs"
FAULTBOX = [sys.executable, "-m", "faultbox"]
# How many times longer a command may take, as on an emulated CPU.
SLOWDOWN = int(os.environ.get("TEST_SLOWDOWN", "1"))


@dataclass
class Run:
    code: int
    stdout: str
    stderr: str

    @cached_property
    def trace(self):
        """For a run with --format json."""
        assert self.stdout, self.stderr
        return json.loads(self.stdout)

    def test(self, name=None):
        """One test of the trace; the only one, if no name is given."""
        (found,) = [each for each in self.trace["tests"] if name in (None, each["name"])]
        return found

    def events(self, type, name=None):
        """The fields of a test's events of one type."""
        return [each["fields"] for each in self.test(name)["events"] if each["type"] == type]

    def expect(self, code):
        assert self.code == code, self.stderr
        assert "Traceback" not in self.stderr and "error: unexpected" not in self.stderr, (
            self.stderr
        )
        return self


class Project:
    """A folder with a spec in it."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def faultbox(self, *args, env=None, timeout=120, **options):
        done = subprocess.run(
            [*FAULTBOX, *map(str, args)],
            **{"cwd": self.folder, **options},
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
            timeout=timeout * SLOWDOWN,
        )
        if "cannot see which file" in done.stderr:
            need_descriptors()
        if "needs a network namespace" in done.stderr:
            need_namespaces()
        return Run(done.returncode, done.stdout, done.stderr)

    def run_spec(self, spec, *args, **options):
        """Writes faultbox.star and tests it, with the trace on stdout."""
        self.write("faultbox.star", spec)
        return self.faultbox("test", "--format", "json", *args, **options)


class Programs:
    """Compiles each program once, into a folder that any user can read."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def c(self, name, static=False, flags=()):
        output = self.folder / "-".join([name, "static" if static else "dynamic", *flags])
        options = ["-O2", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE", "-pthread", *flags]
        options += ["-static"] if static else []
        return self._build(output, ["gcc", *options, "-o", output, PROGRAMS / f"{name}.c"])

    def go(self, name):
        """Static and stripped."""
        output = self.folder / f"{name}-go"
        command = ["go", "build", "-ldflags=-s -w", "-o", output, PROGRAMS / f"{name}.go"]
        return self._build(output, command, CGO_ENABLED="0")

    def _build(self, output, command, **env):
        if not output.exists():
            need_program(command[0])
            subprocess.run(command, check=True, env={**os.environ, **env})
        return output
