"""One replay of a capsule: a lease, the command, the judgement and the record."""

import contextlib
import os
import shlex
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from faultbox.capsule import junit
from faultbox.capsule.checkout import Checkout
from faultbox.capsule.leases.lease import Lease
from faultbox.capsule.leases.place import Job
from faultbox.capsule.manifest import BUNDLE_CLASS, DEFAULT_WALL_TIME, ReplayRecord
from faultbox.capsule.oracle import TAIL_BYTES, Judgement, judge
from faultbox.capsule.store import Capsule, CapsuleError, Document, timestamp
from faultbox.linux.interrupts import interrupt_signals
from faultbox.model.errors import FaultboxError, LaunchError, UsageError
from faultbox.model.results import ReplayLabel
from faultbox.report.terminal import Colour, indented, paint, printable, say, warn


class Options(msgspec.Struct, frozen=True):
    lease: str | None = None
    image: str | None = None
    keep: bool = False
    sync: bool = True
    reclaim: bool = False
    junit: Sequence[str] = ()
    # For the regression gate: today's code, and not the code that failed.
    todays_source: bool = False


class Replay:
    def __init__(self, capsule: Capsule, options: Options) -> None:
        self._capsule = capsule
        self._options = options
        self._manifest = manifest = capsule.read()
        if manifest.replay.command_mode != "shell" or not manifest.replay.command.strip():
            raise CapsuleError(
                f"{capsule.path} has no shell command to replay",
                "Set replay.command, and replay.command_mode: shell.",
            )
        self._from_bundle = manifest.capsule_class == BUNDLE_CLASS
        self._checkout = Checkout.find()
        self._record = ReplayRecord(at=timestamp(), command=manifest.replay.command)
        self._extras: Document = {}
        self._tail = bytearray()
        self._lease: Lease | None = None
        self._interruptible = True

    def run(self) -> ReplayLabel:
        """An error or an interrupt is recorded, and then raised."""
        began = time.monotonic_ns()
        with contextlib.ExitStack() as resources:
            for number in interrupt_signals():
                resources.callback(signal.signal, number, signal.signal(number, self._stop))
            resources.callback(self._release)
            try:
                judgement = self._attempt()
            except (FaultboxError, KeyboardInterrupt) as error:
                cause = error.message if isinstance(error, FaultboxError) else "interrupted"
                self._conclude(Judgement(ReplayLabel.ENVIRONMENT, cause), began)
                raise
            self._conclude(judgement, began)
        return judgement.outcome

    def _attempt(self) -> Judgement:
        options, record = self._options, self._record
        bundle = self._bundle() if self._from_bundle else None
        if options.todays_source and bundle:
            record.command = f"{record.command.rstrip()} --source {self._todays_spec()}"
        if not options.todays_source:
            self._warn_of_another_commit()
        try:
            lease = self._take_lease()
            # Outside a repository there is no telling what belongs, and a bundle needs nothing.
            if options.sync and (self._checkout.in_git or options.todays_source or not bundle):
                lease.sync(self._checkout)
            elif not (bundle or options.lease or options.image):
                warn("--no-sync without --id runs the command in an empty folder")
            # A report from an earlier run must not pass for this one's.
            lease.place.delete(options.junit)
            say(f"Command: {indented(record.command).lstrip()}")
            limit = self._manifest.cost.max_wall_time_sec
            seconds = min(limit, 2**32) if limit > 0 else DEFAULT_WALL_TIME
            record.exit_code = lease.place.run(Job(record.command, seconds, self._show, bundle))
        except OSError as error:
            raise LaunchError(f"cannot prepare the lease: {error}") from error
        if options.junit:
            summary = junit.summarize(options.junit, lease.place.read)
            self._extras["junit"] = msgspec.to_builtins(summary)
            say(f"JUnit: {summary}")
            for problem in summary.unread:
                warn(problem)
        return judge(self._manifest, record.exit_code, bytes(self._tail))

    def _take_lease(self) -> Lease:
        options = self._options
        if options.lease is None:
            self._lease = Lease.create(self._checkout, options.image or "", options.keep)
            return self._lease
        lease = Lease.find(options.lease)
        lease.lock()
        self._lease = lease
        if options.image not in (None, lease.record.image):
            kind = f'of the image "{lease.record.image}"' if lease.record.image else "a folder"
            raise UsageError(f"lease {lease.id} is {kind}", "Leave out --image, or --id.")
        lease.claim(self._checkout, options.reclaim)
        return lease

    def _bundle(self) -> Path:
        path = self._capsule.folder / Path(self._manifest.source.bundle).name
        if not path.is_file():
            raise CapsuleError(f"the capsule has lost its bundle, {path}", "Capture it again.")
        return path

    def _todays_spec(self) -> str:
        spec = Path(self._manifest.source.spec)
        if spec.is_absolute() or ".." in spec.parts or not (self._checkout.root / spec).is_file():
            raise CapsuleError(
                f'{self._checkout.root} has no spec "{self._manifest.source.spec}"',
                f"Set source.spec in {self._capsule.path} to its path from the checkout's top.",
            )
        return shlex.quote(f"./{spec}")

    def _warn_of_another_commit(self) -> None:
        captured = self._manifest.source.head_sha
        if captured and not (head := self._checkout.head() or "no commit").startswith(captured):
            warn(f"the failure was captured at {captured[:12]}, and the checkout is at {head[:12]}")

    def _show(self, chunk: bytes) -> None:
        self._tail += chunk
        del self._tail[:-TAIL_BYTES]
        # A reader that went away does not change the outcome.
        with contextlib.suppress(OSError):
            while chunk:
                chunk = chunk[os.write(1, chunk) :]

    def _stop(self, *_: Any) -> None:
        """Only once, so that a second Ctrl-C cannot cut the clean-up or the record short."""
        if self._interruptible:
            self._interruptible = False
            raise KeyboardInterrupt

    def _conclude(self, judgement: Judgement, began: int) -> None:
        self._interruptible = False
        record, (outcome, note) = self._record, judgement
        record.outcome, record.note = outcome.value, printable(note)
        record.duration_ms = (time.monotonic_ns() - began) // 1_000_000
        record.kept_lease = bool(self._lease and self._lease.record.kept)
        if outcome is ReplayLabel.REPRODUCED:
            signed = self._manifest.oracle.failure_signature
            record.replay_quality = "semantically_identical" if signed else "exit_code_only"
        else:
            record.replay_quality = "none"
        if self._lease and record.kept_lease:
            self._extras["lease"] = self._lease.id
        fields = msgspec.structs.asdict(record) | self._extras
        entry = {key: value for key, value in fields.items() if value is not None}

        def append(document: Document) -> None:
            document["replays"] = [*(document.get("replays") or ()), entry]

        wanted = ReplayLabel.PASS if self._options.todays_source else ReplayLabel.REPRODUCED
        colour: Colour = "green" if outcome is wanted else "red"
        say(f"Outcome: {paint(record.outcome, colour)} ({record.note})")
        self._capsule.update(append)

    def _release(self) -> None:
        if lease := self._lease:
            try:
                lease.release()
            except FaultboxError as error:
                warn(f"cannot clean up lease {lease.id}: {error.message}")
            if lease.record.kept:
                say(f"Lease: {lease.id} ({lease.record.slug}), at {printable(lease.location)}")
