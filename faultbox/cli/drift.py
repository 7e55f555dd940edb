"""Compares a spec's images and programs with its lock."""

import os
import shlex
from pathlib import Path

from faultbox.bundle.lock import LOCK_NAME, Lock, drift, read_lock
from faultbox.model.errors import FaultboxError, UsageError
from faultbox.model.suite import Suite
from faultbox.report.terminal import warn
from faultbox.run.installed import current_lock

STRICT_VARIABLE = "FAULTBOX_LOCK_STRICT"
_STRICTNESS = {"1": True, "true": True, "": False, "0": False, "false": False}


def lock_path(suite: Suite) -> Path:
    return suite.path.with_name(LOCK_NAME)


def relock_advice(suite: Suite) -> str:
    return f"To pin what is here now, run: faultbox lock {shlex.quote(str(suite.path))}"


def differences(locked: Lock, current: Lock) -> list[str]:
    if locked.binaries is None and current.binaries:
        warn(f"{LOCK_NAME} pins only images; `faultbox lock` adds the programs")
    return drift(locked, current)


def check_before_tests(suite: Suite) -> None:
    """Warns about drift, or raises in strict mode."""
    strict, path = _is_strict(), lock_path(suite)
    if (locked := read_lock(path)) is None:
        if strict:
            message = f"{STRICT_VARIABLE} is set, and {path} does not exist"
            raise FaultboxError(message, relock_advice(suite))
        return
    try:
        found = differences(locked, current_lock(suite))
    except FaultboxError as error:
        if strict:
            raise
        warn(f"{LOCK_NAME} was not checked: {error.message}")
        return
    if found:
        listed = "\n  ".join([f"{LOCK_NAME} is out of date:", *found])
        if strict:
            raise FaultboxError(f"{STRICT_VARIABLE} is set, and {listed}", relock_advice(suite))
        warn(f"{listed}\n{relock_advice(suite)}")


def _is_strict() -> bool:
    value = os.environ.get(STRICT_VARIABLE, "")
    if (strict := _STRICTNESS.get(value.strip().lower())) is None:
        raise UsageError(f'{STRICT_VARIABLE} cannot be "{value}"', "Set it to 1 or 0.")
    return strict
