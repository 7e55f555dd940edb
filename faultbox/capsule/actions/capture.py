"""Reads a failed run and writes its capsule."""

import hashlib
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from faultbox.bundle.destination import writing
from faultbox.capsule.actions.failure_line import failure_signature
from faultbox.capsule.actions.github import GitHub, GitHubError, Job, Run
from faultbox.capsule.actions.job_log import failed_section, program_lines
from faultbox.capsule.actions.jobs import choose_job, failed_jobs, failed_step
from faultbox.capsule.actions.reference import RunReference
from faultbox.capsule.manifest import (
    ACTIONS_CLASS,
    CAPSULE_VERSION,
    CLASS_VERSION,
    DEFAULT_WALL_TIME,
    ReplayPlan,
    Source,
)
from faultbox.capsule.oracle import TAIL_BYTES
from faultbox.capsule.store import MANIFEST_NAME, Capsule, Document, timestamp
from faultbox.model.errors import UsageError

_LOG_PATH = "logs/failed.log"
_SUCCESS = "The command exits nonzero, and prints the failure signature if there is one."


class Request(msgspec.Struct, frozen=True):
    reference: RunReference
    replay: ReplayPlan
    output: str | None
    scenario: str | None
    job: str | None
    # None when the log is not wanted.
    max_log_bytes: int | None


def capture(request: Request, warn: Callable[[str], None]) -> Capsule:
    reference = request.reference
    github = GitHub(reference)
    linked = github.job(reference.job_id) if reference.job_id else None
    run = github.run(_attempt(reference, linked))
    jobs = github.jobs(run.run_attempt)
    job = choose_job(run, jobs, request.job, linked)
    others = [each for each in failed_jobs(jobs) if each.id != job.id]
    is_named = linked is not None or request.job is not None
    if others and not is_named:
        names = ", ".join(f'"{each.name}"' for each in others)
        warn(f'capturing "{job.name}"; use --job for the other failed jobs: {names}')

    folder = request.output or _default_folder(reference.repo, run, job, others, is_named)
    capsule = Capsule(Path(folder) / MANIFEST_NAME)
    document = _document(request, run, job)
    files: dict[str, bytes | Path] = {}
    # What GitHub no longer has is left out, so that an earlier capture's copy stays.
    if request.max_log_bytes is None:
        document["oracle"]["failure_signature"] = None
    else:
        try:
            log, signature = _read_log(github, job, request.max_log_bytes)
        except GitHubError as error:
            warn(f"no log was captured: {error.message}")
        else:
            files[_LOG_PATH] = log
            entry = {"name": "failed.log", "path": _LOG_PATH, "size": len(log)}
            document["artifacts"]["logs"] = [entry | {"digest": _digest(log)}]
            document["oracle"]["failure_signature"] = signature
    try:
        document["artifacts"]["github"] = [
            {"name": each.name, "url": each.archive_download_url, "size": each.size_in_bytes}
            for each in github.artifacts()
            if not each.expired
        ]
    except GitHubError as error:
        warn(f"no artifacts were listed: {error.message}")
    if capsule.path.is_file():
        # The time limit is the user's to edit.
        document["cost"] = msgspec.to_builtins(capsule.read().cost)
    elif document["oracle"].get("failure_signature") is None:
        document["oracle"].pop("failure_signature", None)
    capsule.capture(document, files)
    return capsule


def _attempt(reference: RunReference, linked: Job | None) -> int | None:
    if not linked:
        return reference.attempt
    attempt = linked.run_attempt or reference.attempt
    if linked.run_id != reference.run_id or reference.attempt not in (None, attempt):
        raise UsageError(
            f"job {linked.id} belongs to attempt {attempt} of run {linked.run_id}",
            "Copy the URL from the job's page.",
        )
    return attempt


def _read_log(github: GitHub, job: Job, limit: int) -> tuple[bytes, str | None]:
    step = failed_step(job)
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as log:
        github.download_log(job, log)
        section = failed_section(log, step.started_at if step else None)
        # A replay searches this much of its output, so an earlier line could never match.
        window = section.tail(log, TAIL_BYTES)
        if not window.decode("utf-8-sig", "replace").strip():
            raise GitHubError("the job's log is empty")
        signature = failure_signature(program_lines(window), finished=job.conclusion == "failure")
        return section.tail(log, limit), signature


def _document(request: Request, run: Run, job: Job) -> Document:
    repo, step = request.reference.repo, failed_step(job)
    source = Source(
        kind="github_actions",
        repo=repo,
        run_id=str(run.id),
        run_url=run.html_url,
        attempt=run.run_attempt,
        workflow_name=run.name or "",
        workflow_path=run.path or "",
        job_name=job.name,
        job_url=job.html_url or "",
        failed_step=step.name if step else "",
        head_sha=run.head_sha,
        head_branch=run.head_branch or "",
        event=run.event or "",
        status=run.status or "",
        conclusion=run.conclusion or "",
        captured_at=timestamp(),
    )
    identity = f"{urlsplit(run.html_url).hostname}/{repo.lower()}/{run.id}/{run.run_attempt}"
    where = " / ".join(filter(None, [run.name, job.name, source.failed_step]))
    return {
        "capsule_version": CAPSULE_VERSION,
        "capsule_id": _digest(f"{identity}/{job.id}".encode()),
        "class": ACTIONS_CLASS,
        "class_version": CLASS_VERSION,
        "scenario": request.scenario or f"Replay {where} from run {run.id} of {repo}",
        "source": msgspec.to_builtins(source),
        "inputs": {
            "source_snapshot_digest": f"git:{run.head_sha}",
            "actions_run_digest": _digest(identity.encode()),
        },
        "oracle": {"type": "deterministic_rerun", "success_condition": _SUCCESS},
        "replay": msgspec.to_builtins(request.replay),
        "cost": {"max_wall_time_sec": DEFAULT_WALL_TIME},
        "artifacts": {},
    }


def _default_folder(repo: str, run: Run, job: Job, others: list[Job], is_named: bool) -> Path:
    parts = [_slug(repo), "actions", str(run.id)]
    if run.run_attempt > 1:
        parts.append(f"attempt-{run.run_attempt}")
    if others or is_named:
        label = _job_label(job)
        parts.append(label)
        if not label or label in map(_job_label, others):
            parts.append(str(job.id))
    return Path("capsules", "-".join(filter(None, parts)))


def _job_label(job: Job) -> str:
    step = failed_step(job)
    return _slug(f"{job.name} {step.name if step else ''}")


def _slug(text: str) -> str:
    return re.sub("[^a-z0-9]+", "-", text.lower()).strip("-")[:80].rstrip("-")


def _digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"
