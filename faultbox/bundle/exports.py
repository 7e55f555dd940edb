"""Writes a run's trace in its other forms: normalised, and for ShiViz."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from faultbox.bundle.destination import writing
from faultbox.bundle.masking import Masker
from faultbox.model.events import Event
from faultbox.model.results import RunResult, TestResult
from faultbox.trace.lanes import Lanes
from faultbox.trace.log import read_events
from faultbox.trace.normalized import NormalizedTest, normalized_lines
from faultbox.trace.shiviz import shiviz_lines


def write_normalized(path: Path, run: RunResult, masker: Masker) -> None:
    tests = (
        NormalizedTest(test.name, test.verdict.outcome, Lanes.of(_masked_events(test, masker)))
        for test in run.tests
    )
    _write(path, normalized_lines(tests))


def write_shiviz(path: Path, run: RunResult, masker: Masker) -> None:
    _write(path, shiviz_lines((test.name, _masked_events(test, masker)) for test in run.tests))


def _masked_events(test: TestResult, masker: Masker) -> Iterator[Event]:
    """Masked just as in trace.json, so that a normalised file equals its run's bundle."""
    mask_name, mask_value = lru_cache(1024)(masker.identifier), lru_cache(1024)(masker.text)
    for event in read_events(test.events_path):
        event.fields = {mask_name(name): mask_value(text) for name, text in event.fields.items()}
        yield event


def _write(path: Path, lines: Iterable[str]) -> None:
    with writing(path), path.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)
