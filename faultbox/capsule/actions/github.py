"""Reads a run through `gh api`.

`gh run view` will not do: Debian's cannot choose an attempt, and `--log-failed` refuses an
unfinished run and leaves out cancelled jobs.
"""

import os
import subprocess
from typing import IO, TypeVar

import msgspec

from faultbox.capsule.actions.reference import RunReference
from faultbox.model.errors import FaultboxError

_TIMEOUT = 600
_LOGGED_OUT = 4
_KEEP_COLOUR = "--allow-escape-sequences"
# Each of these would make gh decorate what it prints.
_DECORATING = ("GH_FORCE_TTY", "CLICOLOR_FORCE", "GH_DEBUG", "DEBUG")

Answer = TypeVar("Answer")


class GitHubError(FaultboxError):
    """gh could not tell us something."""


class Run(msgspec.Struct):
    id: int
    html_url: str
    head_sha: str
    run_attempt: int = 1
    name: str | None = None
    path: str | None = None
    head_branch: str | None = None
    event: str | None = None
    status: str | None = None
    conclusion: str | None = None


class Step(msgspec.Struct):
    name: str
    conclusion: str | None = None
    started_at: str | None = None


class Job(msgspec.Struct):
    id: int
    run_id: int
    name: str
    run_attempt: int | None = None
    html_url: str | None = None
    conclusion: str | None = None
    steps: list[Step] | None = None


class Artifact(msgspec.Struct):
    name: str
    size_in_bytes: int
    archive_download_url: str
    expired: bool = False


class GitHub:
    def __init__(self, reference: RunReference) -> None:
        self._reference = reference
        self._run = f"runs/{reference.run_id}"

    def run(self, attempt: int | None) -> Run:
        """The latest attempt, unless one is given."""
        path = f"{self._run}/attempts/{attempt}" if attempt else self._run
        return _decoded(self._get(path), Run)

    def job(self, job_id: int) -> Job:
        return _decoded(self._get(f"jobs/{job_id}"), Job)

    def jobs(self, attempt: int) -> list[Job]:
        return self._all(f"{self._run}/attempts/{attempt}", "jobs", Job)

    def artifacts(self) -> list[Artifact]:
        return self._all(self._run, "artifacts", Artifact)

    def download_log(self, job: Job, file: IO[bytes]) -> None:
        # A newer gh withholds a coloured log without this flag, and an older one rejects the flag.
        flags = [_KEEP_COLOUR] if _KEEP_COLOUR.encode() in _gh_api("--help").stdout else []
        self._get(f"jobs/{job.id}/logs", *flags, output=file)

    def _all(self, parent: str, key: str, kind: type[Answer]) -> list[Answer]:
        lines = self._get(f"{parent}/{key}?per_page=100", "--paginate", "--jq", f".{key}[]")
        return [_decoded(line, kind) for line in lines.splitlines()]

    def _get(self, path: str, *flags: str, output: IO[bytes] | int = subprocess.PIPE) -> bytes:
        endpoint = f"repos/{self._reference.repo}/actions/{path}"
        host = ["--hostname", self._reference.host] if self._reference.host else []
        done = _gh_api(*host, *flags, endpoint, output=output)
        if done.returncode == 0:
            return done.stdout or b""
        said = " ".join(done.stderr.decode(errors="replace").split())[:500]
        login = " ".join(["gh auth login", *host])
        if done.returncode == _LOGGED_OUT or "HTTP 401" in said:
            raise GitHubError("gh is not logged in", f'Run "{login}", or set a valid token.')
        if "HTTP 410" in said:
            raise GitHubError(f"{endpoint} has expired (HTTP 410)")
        hidden = "HTTP 403" in said or "HTTP 404" in said
        raise GitHubError(
            f"gh could not read {endpoint}: {said or f'exit code {done.returncode}'}",
            'Check the address, and the account in "gh auth status".' if hidden else "",
        )


def _gh_api(
    *words: str, output: IO[bytes] | int = subprocess.PIPE
) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(
            ["gh", "api", *words],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.PIPE,
            env={key: value for key, value in os.environ.items() if key not in _DECORATING},
            timeout=_TIMEOUT,
        )
    except OSError as error:
        raise GitHubError(
            f"cannot run gh: {error.strerror}",
            'Install the GitHub CLI (the package "gh"), then run "gh auth login".',
        ) from error
    except subprocess.TimeoutExpired as error:
        message = f"gh did not finish in {_TIMEOUT} seconds"
        raise GitHubError(message, "Check the network, and try again.") from error


def _decoded(content: bytes, kind: type[Answer]) -> Answer:
    try:
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise GitHubError(
            f"gh's answer is not an Actions {kind.__name__.lower()}: {error}",
            "Check that the host is a GitHub server.",
        ) from error
