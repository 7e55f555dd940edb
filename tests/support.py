"""Helpers that tests of every folder share."""

import os
import shutil
import socket
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
ORIGINAL_BUNDLE = ROOT.parent / "shared" / "data" / "original-0.18.1-redis.fb"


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
    need(os.geteuid() == 0, "needs root")


def original_bundle():
    """A bundle written by the Go implementation. It is optional, in CI too."""
    if not ORIGINAL_BUNDLE.exists():
        pytest.skip("the Go implementation's sample bundle is not beside this checkout")
    return ORIGINAL_BUNDLE


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, what, timeout=20):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)
    return value
