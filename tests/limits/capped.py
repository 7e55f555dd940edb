"""Runs commands under caps on memory and processor time, all in one process."""

import contextlib
import io
import json
import os
import resource
import subprocess
import sys

from tests.support import ROOT

MEMORY, SECONDS = 400 << 20, 40


def outcomes(folder, cases):
    """Each case is a command and its files. Gives each one's exit code and output."""
    commands = {}
    for number, (name, (command, files)) in enumerate(cases.items()):
        home = folder / str(number)
        home.mkdir()
        for file, content in files.items():
            (home / file).write_bytes(content if isinstance(content, bytes) else content.encode())
        commands[name] = str(home), command
    done = subprocess.run(
        [sys.executable, "-m", "tests.limits.capped", json.dumps(commands)],
        cwd=ROOT,
        capture_output=True,
        text=True,
        env=os.environ | {"RUST_BACKTRACE": "1"},
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def _run(home, command):
    from faultbox.cli.main import main

    os.chdir(home)
    said = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        return main(command.split()), said.buffer.getvalue().decode()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    print(json.dumps({name: _run(*case) for name, case in json.loads(sys.argv[1]).items()}))
