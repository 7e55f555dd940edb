"""Which run the command line means."""

import re

import msgspec

from faultbox.model.errors import UsageError

_HOST = r"(?P<host>[a-z0-9][a-z0-9.-]*)"
_REPO = r"(?P<repo>\w[\w-]*/(?!\.\.?(?:/|$))[\w.-]+)"
_NUMBER = r"[1-9][0-9]{0,18}"
_URL = re.compile(
    rf"(?:https?://)?(?:www\.(?=github\.com/))?{_HOST}/{_REPO}/actions/runs/(?P<run>{_NUMBER})"
    rf"(?:/attempts/(?P<attempt>{_NUMBER}))?(?:/job/(?P<job>{_NUMBER}))?/*(?:[?#].*)?",
    re.ASCII | re.IGNORECASE,
)
_REPO_FLAG = re.compile(rf"(?:{_HOST}/)?{_REPO}", re.ASCII | re.IGNORECASE)


class RunReference(msgspec.Struct, frozen=True):
    # Without a host, gh uses its default.
    host: str | None
    repo: str
    run_id: int
    attempt: int | None = None
    job_id: int | None = None


def parse_reference(run: str, repo: str | None) -> RunReference:
    run = run.strip()
    named = _REPO_FLAG.fullmatch(repo or "")
    if repo is not None and not named:
        raise UsageError(f'--repo cannot be "{repo}"', "Write OWNER/NAME or HOST/OWNER/NAME.")
    named_host = named["host"].lower() if named and named["host"] else None
    if re.fullmatch(_NUMBER, run):
        if not named:
            raise UsageError("a run id needs --repo", "Add --repo OWNER/NAME, or give the URL.")
        return RunReference(named_host, named["repo"], int(run))
    url = _URL.fullmatch(run)
    if not url:
        raise UsageError(
            f'"{run}" is not the URL or the id of an Actions run',
            "A run's URL looks like https://github.com/OWNER/NAME/actions/runs/123.",
        )
    host = url["host"].lower()
    if named and (named["repo"].lower() != url["repo"].lower() or named_host not in (None, host)):
        raise UsageError(
            f"--repo is {repo}, but the URL is in {host}/{url['repo']}", "Leave out --repo."
        )
    attempt, job = (int(url[key]) if url[key] else None for key in ("attempt", "job"))
    return RunReference(host, url["repo"], int(url["run"]), attempt, job)
