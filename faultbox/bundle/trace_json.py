"""Writes trace.json, a batch of events at a time."""

import json
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, BinaryIO

import msgspec
from msgspec.structs import asdict

from faultbox.bundle.masking import Masker
from faultbox.bundle.plan import matrix_cells
from faultbox.model.events import Event
from faultbox.model.leaves import Leaf
from faultbox.model.results import Outcome, RunResult, TestResult
from faultbox.model.suite import Suite
from faultbox.trace.log import read_events

TRACE_VERSION = 2
_BATCH = 256
_RESULTS = {
    Outcome.PASSED: "pass",
    Outcome.FAILED: "fail",
    Outcome.ERRORED: "error",
    Outcome.INCONCLUSIVE: "inconclusive",
    Outcome.HALTED: "halted",
}
_encode = msgspec.json.Encoder().encode


class TraceEvent(msgspec.Struct, gc=False):
    """An event as trace.json spells it."""

    seq: int
    timestamp: str
    type: str
    event_type: str = ""
    partition_key: str = ""
    service: str = ""
    fields: dict[str, str] = {}
    vector_clock: dict[str, int] = {}


def write_trace(
    file: BinaryIO,
    run: RunResult,
    suite: Suite,
    masker: Masker,
    replay_command: Callable[[TestResult], str],
) -> None:
    """`replay_command` is asked about each test that did not pass; "" leaves the key out."""
    head = {
        "version": TRACE_VERSION,
        "star_file": suite.path.name,
        "duration_ms": run.duration_ms,
        "pass": run.count(Outcome.PASSED),
        "fail": sum(test.verdict.outcome.is_failure for test in run.tests),
    }
    file.write(open_list(head, "tests"))
    cells = matrix_cells(suite)
    for number, test in enumerate(run.tests):
        cell = cells.get(Leaf.named(test.name).test, {})
        file.write(b",\n" if number else b"\n")
        file.write(open_list(_describe(test, masker, replay_command) | cell, "events"))
        _write_events(file, read_events(test.events_path), masker)
        file.write(b"\n]}")
    file.write(b"\n]}\n")


def open_list(head: dict[str, Any], key: str) -> bytes:
    """An object that is left open, inside the list under its last key."""
    text = json.dumps({**head, key: []}, ensure_ascii=False)
    return text.removesuffix("]}").encode("utf-8", "replace")


def _describe(
    test: TestResult, masker: Masker, replay_command: Callable[[TestResult], str]
) -> dict[str, Any]:
    verdict = test.verdict
    passed = verdict.outcome.counts_as is Outcome.PASSED
    where = vars(verdict.location) if verdict.location else {}
    optional = {
        "reason": masker.text(verdict.reason),
        "failure_type": verdict.failure_type,
        **where,
        "replay_command": "" if passed else replay_command(test),
        "assertion": verdict.assertion and masker.values(asdict(verdict.assertion)) | where,
        "runs": test.runs * (test.runs > 1),
        "schedules": test.schedules,
        "faults": [_masked_report(asdict(fault), masker) for fault in test.faults],
        "syscall_summary": {name: asdict(calls) for name, calls in test.syscall_summary.items()},
        "telemetry": {name: asdict(counts) for name, counts in test.telemetry.items()},
        "diagnostics": [_masked_report(asdict(note), masker) for note in test.diagnostics],
        "choices": {masker.identifier(point): made for point, made in test.choices.items()},
    }
    return {
        "name": test.name,
        "result": _RESULTS[verdict.outcome.counts_as],
        "outcome": verdict.outcome,
        "seed": test.seed,
        "duration_ms": test.duration_ms,
        "assertions": test.assertions,
        **{key: value for key, value in optional.items() if value},
    }


def _masked_report(report: dict[str, Any], masker: Masker) -> dict[str, Any]:
    return {
        key: value if key == "service" else masker.values(value)
        for key, value in report.items()
        if value != ""
    }


def _write_events(file: BinaryIO, events: Iterator[Event], masker: Masker) -> None:
    spelled = (
        TraceEvent(
            event.seq,
            event.timestamp,
            event.type,
            event.event_type,
            event.service,
            event.service,
            event.fields,
            event.vector_clock,
        )
        for event in events
    )
    separator = b"\n"
    while batch := list(islice(spelled, _BATCH)):
        encoded = b",\n".join(map(_encode, batch))
        if masker.may_change(encoded):
            encoded = b",\n".join(_encode_masked(event, masker) for event in batch)
        file.write(separator + encoded)
        separator = b",\n"


def _encode_masked(event: TraceEvent, masker: Masker) -> bytes:
    event.fields = {
        masker.identifier(name): masker.text(value) for name, value in event.fields.items()
    }
    return _encode(event)
