"""Importing a module registers its targets."""

from tests.fuzz.target import TARGETS
from tests.fuzz.targets import binaries, codecs, files, kernel, mocks, patterns, texts

__all__ = ["TARGETS", "binaries", "codecs", "files", "kernel", "mocks", "patterns", "texts"]
