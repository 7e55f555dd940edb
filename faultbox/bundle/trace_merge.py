"""Joins the shards' traces. `write_trace` puts each event on a line, so none has to be parsed."""

import json
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from faultbox.bundle.reader import Bundle
from faultbox.bundle.shard_set import ShardSet
from faultbox.bundle.trace_json import TRACE_VERSION, open_list
from faultbox.bundle.trace_text import CLOSING, trace_lines
from faultbox.model.errors import BundleError
from faultbox.model.results import Outcome


def merge_traces(shards: ShardSet, trace: Path, bundle: Path) -> dict[str, str]:
    """Works in the folder of `trace`. Returns each test's replay line, which now names `bundle`."""
    pieces = {row.name: trace.with_name(f"test-{n}") for n, row in enumerate(shards.tests)}
    replay_lines: dict[str, str] = {}
    heads = [_split(part.bundle, pieces, bundle, replay_lines) for part in shards.parts]
    outcomes = [Outcome(row.outcome) for row in shards.tests]
    head = {
        "version": TRACE_VERSION,
        "star_file": heads[0]["star_file"],
        "duration_ms": max(each["duration_ms"] for each in heads),
        "pass": sum(outcome.counts_as is Outcome.PASSED for outcome in outcomes),
        "fail": sum(outcome.is_failure for outcome in outcomes),
    }
    with trace.open("wb") as file:
        file.write(open_list(head, "tests"))
        for number, piece in enumerate(pieces.values()):
            file.write(b",\n" if number else b"\n")
            with piece.open("rb") as source:
                shutil.copyfileobj(source, file)
            piece.unlink()
        file.write(b"\n]}\n")
    return replay_lines


def _split(
    shard: Bundle, pieces: dict[str, Path], bundle: Path, replay_lines: dict[str, str]
) -> dict[str, Any]:
    """Writes each test to its piece, and returns the keys that come before the tests."""
    lines = trace_lines(shard.content("trace.json"))
    try:
        head = json.loads(next(lines) + CLOSING)
        for row in shard.manifest.tests:
            test = json.loads(next(lines) + CLOSING)
            if (test["name"], test["outcome"]) != (row.name, row.outcome):
                raise ValueError(f"it differs from the manifest at {row.name}")
            if "replay_command" in test:
                program, command, _, *flags = shlex.split(test["replay_command"])
                line = shlex.join([program, command, str(bundle), *flags])
                replay_lines[row.name] = test["replay_command"] = line
            with pieces[row.name].open("wb") as piece:
                piece.write(open_list(test, "events") + b"\n")
                _copy_events(lines, piece)
        if next(lines) != CLOSING:
            raise ValueError("it has more tests than the manifest")
        return {"star_file": head["star_file"], "duration_ms": int(head["duration_ms"])}
    except (ValueError, KeyError, TypeError, StopIteration) as error:
        raise BundleError(
            f"the trace.json of {shard.path} is not as Faultbox wrote it: {error or 'cut short'}",
            "Merge the shard's bundle unedited.",
        ) from error


def _copy_events(lines: Iterator[bytes], piece: IO[bytes]) -> None:
    while not (line := next(lines)).startswith(CLOSING):
        piece.write(line + b"\n")
    piece.write(CLOSING)
