"""Helpers that tests of every folder share."""

import contextlib
import itertools
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

from faultbox.linux import capabilities, inspection
from faultbox.linux.procfs import ProcFS

ROOT = Path(__file__).resolve().parent.parent
ORIGINAL_BUNDLE = ROOT.parent / "shared" / "data" / "original-0.18.1-redis.fb"

# Above the examples' ports and below the ephemeral ones. Each process starts somewhere else.
_PORTS = range(20_000, 32_000)
_ports = itertools.islice(itertools.cycle(_PORTS), os.getpid() * 997 % len(_PORTS), None)
_claims = []
_MOST_CLAIMS = 200


def need(condition, reason):
    """Skips when something is missing, except in CI, which must have it."""
    if condition:
        return
    if os.environ.get("CI") == "true":
        pytest.fail(f"CI must not skip this test: {reason}")
    pytest.skip(reason)


def need_program(name):
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    need(path, f"{name} is not installed")
    return path


def need_root():
    """A container's root lacks these unless they are added."""
    held = all(map(capabilities.has, ("CAP_SYS_ADMIN", "CAP_SYS_PTRACE")))
    need(os.geteuid() == 0 and held, "needs root, with CAP_SYS_ADMIN and CAP_SYS_PTRACE")


def need_descriptors():
    """For short(), to= and protocol faults."""
    with contextlib.closing(ProcFS.own()) as proc:
        try:
            inspection.borrow(proc, os.getpid(), -1)
        except PermissionError:
            need(False, "needs pidfd_getfd (in Docker: --cap-add SYS_PTRACE)")


def need_namespaces():
    """For --jobs."""
    user = [] if capabilities.has("CAP_SYS_ADMIN") else ["--map-root-user"]
    done = subprocess.run([need_program("unshare"), *user, "--net", "true"], capture_output=True)
    need(done.returncode == 0, "needs CAP_SYS_ADMIN, or unprivileged user namespaces")


def original_bundle():
    """A bundle written by the Go implementation. It is optional, in CI too."""
    if not ORIGINAL_BUNDLE.exists():
        pytest.skip("the Go implementation's sample bundle is not beside this checkout")
    return ORIGINAL_BUNDLE


def free_port():
    """One that no test beside this one is given, and that the kernel gives to no connection."""
    for port in itertools.islice(_ports, len(_PORTS)):
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0faultbox-test-port-{port}")
            for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
                with socket.socket(type=kind) as probe:
                    probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
            continue
        _claims.append(claim)
        if len(_claims) > _MOST_CLAIMS:
            _claims.pop(0).close()
        return port
    pytest.fail(f"no port is free from {_PORTS[0]} to {_PORTS[-1]}")


def wait_until(condition, what, timeout=20):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)
    return value
