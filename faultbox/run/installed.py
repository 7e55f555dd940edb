"""The programs and images that a spec names, as this machine has them."""

import contextlib
from pathlib import Path
from typing import Any

from faultbox.bundle.environment import describe_program, describe_run
from faultbox.bundle.lock import Lock
from faultbox.model.errors import FaultboxError, LaunchError
from faultbox.model.sources import Container
from faultbox.model.suite import Suite
from faultbox.targets.docker import engine
from faultbox.targets.process import program_of


def environment_of(suite: Suite) -> dict[str, Any]:
    """For env.json."""
    programs = {}
    for name, service in suite.services.items():
        # A missing program is each test's to report.
        with contextlib.suppress(LaunchError):
            if program := program_of(service):
                programs[name] = program
    return describe_run(suite, programs)


def docker_environment_of(suite: Suite) -> dict[str, Any]:
    """For env.json. Empty without containers, or without an engine, which each test reports."""
    if _containers(suite):
        with contextlib.suppress(FaultboxError):
            version, images = engine.describe_images(_references(suite))
            return {"docker_version": version, **({"images": images} if images else {})}
    return {}


def obtain_images(suite: Suite) -> None:
    """Raises unless the containers have an engine and their images, pulled if need be."""
    if _containers(suite):
        engine.describe_images([])
        engine.pull_digests(_references(suite))


def current_lock(suite: Suite) -> Lock:
    """Pulls absent images. Raises if anything is missing."""
    binaries = {}
    for name, service in suite.services.items():
        try:
            if program := program_of(service):
                binaries[name] = _digest(program)
        except FaultboxError as error:
            error.location = service.location
            raise
    references = _references(suite)
    return Lock(engine.pull_digests(references) if references else {}, binaries)


def _digest(program: Path) -> str:
    if digest := describe_program(program).get("sha256"):
        return f"sha256:{digest}"
    raise FaultboxError(f"cannot read the program {program}", "Make it readable, to pin it.")


def _containers(suite: Suite) -> list[Container]:
    return [each.source for each in suite.services.values() if isinstance(each.source, Container)]


def _references(suite: Suite) -> list[str]:
    return sorted({container.image for container in _containers(suite) if container.image})
