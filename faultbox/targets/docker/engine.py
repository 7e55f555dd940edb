"""The connection to the Docker engine, and questions about its images and containers."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from faultbox.model.errors import Code, FaultboxError, LaunchError

if TYPE_CHECKING:
    from docker import DockerClient

# The engine's answer to an inspection.
Details = dict[str, Any]

_COMPOSE_SERVICE = "com.docker.compose.service"
_COMPOSE_PROJECT = "com.docker.compose.project"


@functools.cache
def client() -> "DockerClient":
    import docker

    try:
        return docker.from_env()
    except (docker.errors.DockerException, OSError) as error:
        raise _unavailable(error) from error


@contextlib.contextmanager
def attempting(what: str, fix: str = "") -> Iterator[None]:
    """Turns the SDK's exceptions into ours."""
    from docker.credentials import StoreError
    from docker.errors import APIError, DockerException
    from requests import RequestException
    from urllib3.exceptions import HTTPError

    try:
        yield
    except APIError as error:
        raise LaunchError(f"cannot {what}: {error.explanation}", fix) from error
    except RequestException as error:
        raise _unavailable(error) from error
    except DockerException as error:
        raise LaunchError(f"cannot {what}: {error}", fix) from error
    except StoreError as error:
        advice = 'Repair that helper, or remove "credsStore" from ~/.docker/config.json.'
        raise LaunchError(f"cannot {what}: {error}", advice) from error
    except HTTPError as error:
        message = f"cannot {what}: the engine's answer broke off"
        raise LaunchError(message, "Check that Docker is still running.") from error


def failure_in(progress: Details) -> str:
    """A streamed answer has status 200 whatever happens. API 1.48 deprecates the plain field."""
    detail = progress.get("errorDetail") or {}
    return str(detail.get("message") or progress.get("error") or detail or "")


def container_id(name: str) -> str:
    """A running container's full id, by its name, its Compose service or the start of its id."""
    with attempting("list the containers"):
        running = client().api.containers()
    found = (
        [each for each in running if f"/{name}" in each["Names"]]
        or [each for each in running if (each["Labels"] or {}).get(_COMPOSE_SERVICE) == name]
        or [each for each in running if name and each["Id"].startswith(name)]
    )
    if len(found) == 1:
        return str(found[0]["Id"])
    names = ", ".join(sorted(map(_shown, found or running)))
    if found:
        message, fix = f'several containers match "{name}": {names}', "Give one's own name."
    else:
        message = f'no running container is called "{name}"'
        fix = f"Start it, or name one of these: {names}." if names else "Start it first."
    raise FaultboxError(message, fix, code=Code.ATTACH_FAILED)


def find_image(reference: str) -> Details | None:
    from docker.errors import NotFound

    fix = 'Write it like "redis:7".'
    with attempting(f'look up the image "{reference}"', fix), contextlib.suppress(NotFound):
        return client().images.get(reference).attrs
    return None


def pull(reference: str) -> Details:
    what = f'pull the image "{reference}"'
    fix = "Check its name and `docker login`, or get it with `docker load` or `docker build`."
    with attempting(what, fix):
        for progress in client().api.pull(reference, stream=True, decode=True):
            if failure := failure_in(progress):
                raise LaunchError(f"cannot {what}: {failure}", fix)
        return client().images.get(reference).attrs


def describe_images(references: Iterable[str]) -> tuple[str, dict[str, str]]:
    """The engine's version, and the digest of each of these images that it has."""
    with attempting("ask for the engine's version"):
        version = client().api.version()["Version"]
    images = {reference: find_image(reference) for reference in references}
    return version, {name: _digest(name, image) for name, image in images.items() if image}


def pull_digests(references: Iterable[str]) -> dict[str, str]:
    """As `describe_images` names them, after pulling those that the engine lacks."""
    return {name: _digest(name, find_image(name) or pull(name)) for name in references}


def _digest(reference: str, image: Details) -> str:
    """The registry's "sha256:...", or the id of an image that came from none."""
    from docker.utils import parse_repository_tag

    repository = parse_repository_tag(reference.partition("@")[0])[0]
    repository = repository.removeprefix("docker.io/").removeprefix("library/")
    known = dict(each.split("@") for each in image.get("RepoDigests") or ())
    return str(reference.partition("@")[2] or known.get(repository) or image["Id"])


def _shown(container: Details) -> str:
    name = min(container["Names"], key=len, default=container["Id"][:12]).lstrip("/")
    project = (container["Labels"] or {}).get(_COMPOSE_PROJECT)
    return f"{name} (project {project})" if project else name


def _unavailable(error: BaseException) -> FaultboxError:
    while deeper := error.__cause__ or error.__context__:
        error = deeper
    where = os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"
    fix = (
        "Run Faultbox as root."
        if isinstance(error, PermissionError)
        else "Start Docker, or set DOCKER_HOST to its socket. If Faultbox runs in a container, "
        "add -v /var/run/docker.sock:/var/run/docker.sock."
    )
    reason = getattr(error, "strerror", None) or error
    return FaultboxError(
        f"no Docker engine answers at {where}: {reason}", fix, code=Code.DOCKER_UNAVAILABLE
    )
