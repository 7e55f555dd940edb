"""What a fuzz target is: a check on any bytes, and valid inputs to start from."""

import tempfile
from collections.abc import Callable, Iterable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

TARGETS = {}


@dataclass
class Target:
    check: Callable[[bytes], None]
    valid_inputs: Iterable[bytes | str]
    # The documented errors. Any other exception is a finding.
    refusals: tuple[type[Exception], ...]

    @cached_property
    def seeds(self):
        return [each.encode() if isinstance(each, str) else each for each in self.valid_inputs]


def target(valid_inputs, *refusals):
    """Inputs that are costly to make can come from a generator."""

    def register(check):
        TARGETS[check.__name__] = Target(check, valid_inputs, refusals)
        return check

    return register


def text(data):
    return data.decode(errors="replace")


@contextmanager
def folder_with(files):
    with tempfile.TemporaryDirectory(prefix="faultbox-fuzz-") as name:
        for file, content in files.items():
            Path(name, file).write_bytes(content)
        yield Path(name)
