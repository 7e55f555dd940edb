"""Turns a finished run into its bundle and its other files."""

import shlex
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from faultbox.bundle.compression import Compression
from faultbox.bundle.destination import (
    check_distinct,
    check_writable,
    choose_destination,
    reserve_destination,
    writing,
)
from faultbox.bundle.exports import write_normalized, write_shiviz
from faultbox.bundle.masking import Masker
from faultbox.bundle.reach import ALLOW_LIVE, outside_reach
from faultbox.bundle.snapshot import Snapshot
from faultbox.bundle.trace_json import write_trace
from faultbox.bundle.writer import write_bundle
from faultbox.model.errors import OutputError
from faultbox.model.results import RunResult, TestResult
from faultbox.model.suite import Suite
from faultbox.report.workflow_commands import defused_json, on_actions
from faultbox.run.installed import docker_environment_of, environment_of


class Outputs(msgspec.Struct, frozen=True):
    """What the user asked to have written."""

    bundle: bool = True
    bundle_path: str | None = None
    compression: Compression = "gzip"
    redact: bool = True
    trace_path: str | None = None
    trace_to_stdout: bool = False
    normalized_path: str | None = None
    shiviz_path: str | None = None
    junit_path: str | None = None
    # Files besides the spec's that must not be written over.
    inputs: tuple[Path, ...] = ()


@dataclass
class Recording:
    """Create it before the tests run: it checks the destinations and copies the spec's files."""

    outputs: Outputs
    suite: Suite
    run: RunResult
    scratch: Path
    # The command, short of --test and --seed, that repeats the run when no bundle is written.
    rerun: list[str]
    bundle: Path | None = None
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._check_destinations()
        if self.outputs.bundle:
            self._snapshot = Snapshot.take(self.suite, self.scratch)
            self._environment = environment_of(self.suite)

    def masker(self) -> Masker:
        return Masker.for_suite(self.suite, self.outputs.redact)

    def replay_command(self, test: TestResult) -> str:
        live = [ALLOW_LIVE] if outside_reach(self.suite) else []
        start = ["faultbox", "replay", str(self.bundle), *live] if self.bundle else self.rerun
        seed = test.seed if start[1] == "replay" or test.derived_from is None else test.derived_from
        return shlex.join([*start, "--test", test.name, "--seed", str(seed)])

    def finish(self) -> None:
        outputs, trace = self.outputs, self.scratch / "trace.json"
        if outputs.bundle:
            try:
                self._write_bundle(trace)
            except OutputError:
                self.bundle = None
                raise
        elif outputs.trace_path is not None or outputs.trace_to_stdout:
            self._write_trace(trace)
        if outputs.junit_path is not None:
            self._write_junit(Path(outputs.junit_path))
        if outputs.trace_path is not None:
            path = Path(outputs.trace_path)
            with writing(path), trace.open("rb") as source, path.open("wb") as copy:
                shutil.copyfileobj(source, copy)
        if outputs.normalized_path is not None:
            write_normalized(Path(outputs.normalized_path), self.run, self.masker())
        if outputs.shiviz_path is not None:
            write_shiviz(Path(outputs.shiviz_path), self.run, self.masker())
        if outputs.trace_to_stdout:
            with trace.open("rb") as source:
                if on_actions():
                    sys.stdout.buffer.writelines(map(defused_json, source))
                else:
                    shutil.copyfileobj(source, sys.stdout.buffer)

    def _check_destinations(self) -> None:
        outputs, run = self.outputs, self.run
        named = {
            "--output": outputs.trace_path,
            "--normalize": outputs.normalized_path,
            "--shiviz": outputs.shiviz_path,
            "--junit": outputs.junit_path,
        }
        paths: dict[str, str | Path] = {
            flag: path for flag, path in named.items() if path is not None
        }
        for path in paths.values():
            check_writable(path)
        if outputs.bundle:
            paths["--bundle"] = choose_destination(outputs.bundle_path, run.seed, run.started_at)
        check_distinct(paths, [*self.suite.files, *outputs.inputs])

    def _write_junit(self, path: Path) -> None:
        from faultbox.report.junit import junit_xml

        xml = junit_xml(self.run, self.suite.path.name, self.masker().text, self.replay_command)
        with writing(path):
            path.write_bytes(xml)

    def _write_trace(self, trace: Path) -> None:
        with writing(trace), trace.open("wb") as file:
            write_trace(file, self.run, self.suite, self.masker(), self.replay_command)

    def _write_bundle(self, trace: Path) -> None:
        run = self.run
        detection = {"detection": run.detection} if run.detection else {}
        # Only now, since the run may have pulled the images.
        docker = docker_environment_of(self.suite)
        with reserve_destination(self.outputs.bundle_path, run.seed, run.started_at) as reserved:
            self.bundle = reserved.path
            self._write_trace(trace)
            written = write_bundle(
                reserved.path,
                run,
                self.suite,
                environment=self._environment | docker | detection,
                trace=trace,
                masker=self.masker(),
                snapshot=self._snapshot,
                compression=self.outputs.compression,
                overwrite=reserved.overwrite,
            )
        self.bundle = written.path
        self.warnings += written.warnings
