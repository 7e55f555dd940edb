"""Reads a run for comparison from a bundle, a trace.json or a normalised trace."""

import codecs
import io
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from faultbox.bundle.archive import CHUNK
from faultbox.bundle.compression import detect
from faultbox.bundle.reader import Bundle
from faultbox.bundle.trace_reader import normalized_tests
from faultbox.model.errors import BundleError
from faultbox.trace.normalized import HEADING, NormalizedTest, parse_normalized

_WANTED = "Name a bundle, a trace.json, or a file that `faultbox test --normalize` wrote."


def read_run(path: Path) -> list[NormalizedTest]:
    try:
        tests = list(_read(path))
    except OSError as error:
        raise BundleError(f"cannot read {path}: {error.strerror}", _WANTED) from error
    except UnicodeError as error:
        raise _unusable(path, "it is not UTF-8 or UTF-16 text") from error
    except ValueError as error:
        raise _unusable(path, str(error).partition("\n")[0]) from error
    if not tests:
        raise _unusable(path, "it holds no tests")
    return tests


def _read(path: Path) -> Iterator[NormalizedTest]:
    if path.is_dir():
        yield from Bundle.open(path).normalized_tests()
        return
    # Opened once and never rewound, so that it can be a pipe.
    with path.open("rb") as file:
        start = file.peek(4)
        if len(start) >= 4 and detect(start):
            yield from Bundle.open(path).normalized_tests()
            return
        is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        yield from _read_text(io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8-sig"))


def _read_text(text: io.TextIOWrapper) -> Iterator[NormalizedTest]:
    lines = enumerate(iter(lambda: text.readline(CHUNK), ""))
    blanks, first = next(((number, line) for number, line in lines if line.strip()), (0, ""))
    if not first:
        raise ValueError("it is empty")
    if first.lstrip().startswith("{"):
        chunks = chain([first], iter(lambda: text.read(CHUNK), ""))
        return normalized_tests(chunk.encode() for chunk in chunks)
    if first.startswith(HEADING):
        return parse_normalized(chain([""] * blanks, [first], text))
    raise ValueError("it is not a Faultbox trace")


def _unusable(path: Path, why: str) -> BundleError:
    return BundleError(f"cannot compare {path}: {why}", _WANTED)
