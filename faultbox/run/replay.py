"""Runs a bundle's tests again, and says whether its failures came back."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from faultbox.bundle.environment import differences
from faultbox.bundle.masking import Masker
from faultbox.bundle.reach import ALLOW_LIVE, attached_pids, outside_reach
from faultbox.bundle.reader import Bundle
from faultbox.bundle.trace_reader import RecordedTest
from faultbox.faults.choices import INJECT
from faultbox.model.errors import (
    FaultboxError,
    LaunchError,
    Location,
    MissingProgramError,
    UsageError,
)
from faultbox.model.leaves import Leaf
from faultbox.model.results import Choices, Outcome, ReplayLabel, TestResult
from faultbox.run.ending import INTERRUPTED
from faultbox.run.installed import docker_environment_of, environment_of, obtain_images
from faultbox.run.runner import Job
from faultbox.run.selection import select
from faultbox.spec import Spec, load_spec
from faultbox.targets.process import program_of
from faultbox.trace.lanes import Difference, Lanes
from faultbox.trace.log import read_events

# Ids, times and addresses that a service puts in its answers, and a message may quote.
_VOLATILE = re.compile(
    r"\d{4}-\d\d-\d\d[T ][\d:.]+|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    r"|\b(0x|(?=\d*[a-f]))[0-9a-f]{10,}\b|\b(duration_ms|seq|pid) ?= ?\"?\d+"
)


class Comparison(msgspec.Struct, frozen=True):
    # None for a test that had not failed.
    label: ReplayLabel | None
    difference: Difference | None


class Replay:
    def __init__(
        self, bundle: Bundle, scratch: Path, source: str | None = None, allow_live: bool = False
    ) -> None:
        """With `source`, today's spec and programs there take the place of the bundle's."""
        bundle.check_replayable()
        self.bundle = bundle
        self.recorded = bundle.recorded_tests()
        self._from_source = source is not None
        if source is None:
            bundle.extract(scratch, "spec/")
            self.spec: Spec = load_spec(
                bundle.spec_path(scratch),
                getenv=bundle.replay_getenv(),
                relocate=bundle.relocator(scratch),
                origin=bundle.originator(scratch),
            )
            self._refuse_recorded_pids()
            if any(service.user for service in self.spec.suite.services.values()):
                for folder in (scratch, *(each for each in scratch.rglob("*") if each.is_dir())):
                    folder.chmod(0o755)
        else:
            self.spec = self._load_source(self._find_spec(Path(source)))
        if not allow_live and (reach := outside_reach(self.spec.suite)):
            raise UsageError(
                "\n  ".join(["the spec reaches outside the bundle:", *reach]),
                f"If the replay may touch these, add {ALLOW_LIVE}.",
            )
        self._check_programs()
        self._check_images()

    def warnings(self) -> list[str]:
        version = self.bundle.version_warning()
        here = environment_of(self.spec.suite) | docker_environment_of(self.spec.suite)
        drift = differences(self.bundle.environment, here)
        return [*([version] if version else []), *drift]

    def jobs(self, patterns: Sequence[str], seed: int | None) -> list[Job]:
        tests = {test.name: test for test in self.spec.suite.tests}
        jobs = []
        for name in select(self.recorded, patterns):
            leaf = Leaf.named(name)
            if leaf.test not in tests:
                raise UsageError(
                    f'the spec has no test "{name}", which the bundle records',
                    "Pick the others with --test.",
                )
            recorded = self.recorded[name]
            if seed in (None, recorded.seed, self.bundle.manifest.seed):
                jobs.append(Job(tests[leaf.test], recorded.seed, recorded.choices, leaf.picks))
            else:
                # A sweep's fault is part of the test, not of what the seed decides.
                faults: Choices = {each: [] for each in recorded.choices if each.startswith(INJECT)}
                jobs.append(Job(tests[leaf.test], seed or 0, faults, leaf.picks))
        if not jobs:
            raise UsageError(f"{self.bundle.path} records no tests")
        return jobs

    def compare(self, result: TestResult) -> Comparison:
        # With --source, today's test may have choices that the recorded one lacked.
        if not (recorded := self.recorded.get(result.name)):
            return Comparison(None, None)
        label = self._label(recorded, result)
        # The Go implementation's events follow other rules, and only our bundles have a root.
        comparable = self.bundle.manifest.source_root and result.seed == recorded.seed
        changed = label or result.verdict.outcome is not recorded.outcome
        if not comparable or not changed or label is ReplayLabel.ENVIRONMENT:
            return Comparison(label, None)
        mask = Masker.for_suite(self.spec.suite).text
        before = Lanes.of(self.bundle.events(result.name), mask)
        now = Lanes.of(read_events(result.events_path), mask)
        return Comparison(label, before.first_difference(now))

    def went_wrong(self, name: str) -> bool:
        """Whether the recorded test failed, or came to no verdict by itself."""
        recorded = self.recorded[name]
        undecided = recorded.outcome is Outcome.INCONCLUSIVE
        return recorded.outcome.is_failure or (undecided and recorded.reason != INTERRUPTED.reason)

    def reproduces(self, result: TestResult) -> bool:
        recorded = self.recorded[result.name]
        return result.verdict.outcome is recorded.outcome and self._same_cause(recorded, result)

    def _label(self, recorded: RecordedTest, result: TestResult) -> ReplayLabel | None:
        verdict, same = result.verdict, self.reproduces(result)
        if verdict.failure_type == "service_start" and not same:
            return ReplayLabel.ENVIRONMENT
        if not recorded.outcome.is_failure or verdict.reason == INTERRUPTED.reason:
            return None
        if verdict.outcome.counts_as is Outcome.PASSED:
            return ReplayLabel.PASS
        return ReplayLabel.REPRODUCED if same else ReplayLabel.NEW

    def _same_cause(self, recorded: RecordedTest, result: TestResult) -> bool:
        mask, location = Masker.for_suite(self.spec.suite).text, result.verdict.location
        if location and recorded.line and self._is_elsewhere(recorded, location):
            return False
        manifest, failed = self.bundle.manifest, result.verdict.assertion
        folder_then = Path(manifest.source_root, manifest.spec_root).parent
        before = (recorded.reason, recorded.actual)
        now = (result.verdict.reason, failed.actual if failed and recorded.actual else "")
        return [_essence(text, folder_then) for text in before] == [
            _essence(mask(text), self.spec.suite.path.parent) for text in now
        ]

    def _is_elsewhere(self, recorded: RecordedTest, now: Location) -> bool:
        """Lines move as a spec is edited, so today's are told apart by their text."""
        if not self._from_source:
            return now.line != recorded.line
        folder_then = Path("spec", self.bundle.manifest.spec_root).parent
        try:
            then = b"".join(self.bundle.content(os.path.normpath(folder_then / recorded.file)))
            today = (self.spec.suite.path.parent / now.file).read_bytes()
        except (UsageError, OSError):
            return False
        if then == today:
            return now.line != recorded.line
        old, new = ([line.strip() for line in text.splitlines()] for text in (then, today))
        failed = old[recorded.line - 1 : recorded.line]
        # A line that was itself rewritten may be the one that fails now.
        return bool(set(failed) & set(new)) and new[now.line - 1 : now.line] != failed

    def _find_spec(self, source: Path) -> Path:
        root = Path(self.bundle.manifest.spec_root)
        for candidate in (source, source / root, source / root.name):
            if candidate.is_file():
                return candidate
        raise UsageError(f"--source {source} has no {root.name}", "Name the spec or its folder.")

    def _refuse_recorded_pids(self) -> None:
        for name, pid in attached_pids(self.spec.suite).items():
            raise UsageError(
                f'"{name}" was attached to process {pid}, and that id may be another\'s by now',
                f"Give today's process in the spec, and replay with --source DIR {ALLOW_LIVE}.",
                location=self.spec.suite.services[name].location,
            )

    def _load_source(self, path: Path) -> Spec:
        """The recorded answers of getenv apply, except one that supplies a pid."""
        recorded = self.bundle.replay_getenv()
        spec = load_spec(path, getenv=recorded)
        pids = {str(pid) for pid in attached_pids(spec.suite).values()}
        stale = [
            name
            for name, value in spec.suite.getenv.items()
            if pids.intersection(re.findall(r"[1-9]\d*", value or ""))
        ]
        if unset := [name for name in stale if name not in os.environ]:
            raise UsageError(
                f"{unset[0]} holds a process id, which a replay never takes from the bundle",
                f"Set {unset[0]} for today's process.",
            )
        if not stale:
            return spec
        return load_spec(path, getenv=lambda name: (os.getenv if name in stale else recorded)(name))

    def _check_images(self) -> None:
        try:
            obtain_images(self.spec.suite)
        except FaultboxError as error:
            message = f"{ReplayLabel.ENVIRONMENT}: {error.message}"
            raise FaultboxError(message, error.suggestion, code=error.code) from error

    def _check_programs(self) -> None:
        for service in self.spec.suite.services.values():
            try:
                program_of(service)
            except LaunchError as error:
                fix = f'The bundle does not hold the program of "{service.name}". Install it here.'
                if not isinstance(error, MissingProgramError):
                    fix = "Run chmod +x on it, or on its copy in the bundle's folder, under spec/."
                raise FaultboxError(
                    f"{ReplayLabel.ENVIRONMENT}: {error.message}",
                    fix,
                    location=service.location,
                    code=error.code,
                ) from error


def _essence(text: str, spec_folder: Path) -> str:
    if spec_folder.is_absolute() and spec_folder.name:
        text = text.replace(str(spec_folder), "")
    return _VOLATILE.sub("", text)
