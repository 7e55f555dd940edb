"""env.json: the machine and the programs that a run used. What is unknown is left out."""

import hashlib
import os
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from faultbox import __version__
from faultbox.model.suite import Suite

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_PLATFORM = {"host_os": "operating system", "host_arch": "architecture", "kernel": "kernel"}
_RUNTIME_MARKERS = {
    "docker": "/.dockerenv",
    "podman": "/run/.containerenv",
    "lima": "/run/lima-boot-done",
    "wsl": "/run/WSL",
}


def describe_host() -> dict[str, Any]:
    system = os.uname()
    host = {
        "faultbox_version": __version__,
        "host_os": system.sysname.lower(),
        "host_arch": _ARCHITECTURES.get(system.machine, system.machine),
        "kernel": system.release,
        "python_version": platform.python_version(),
        "runtime_hints": [name for name, path in _RUNTIME_MARKERS.items() if os.path.exists(path)],
    }
    return {key: value for key, value in host.items() if value}


def describe_run(suite: Suite, programs: Mapping[str, Path]) -> dict[str, Any]:
    """`programs` gives each service's resolved program. The result is not masked yet."""
    described = {path: describe_program(path) for path in set(programs.values())}
    return {
        **describe_host(),
        "programs": {service: described[path] for service, path in programs.items()},
        "services": {name: {"env": dict(service.env)} for name, service in suite.services.items()},
    }


def differences(recorded: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """A sentence for each part of the platform, each program and each image that has changed."""
    found = [
        f"the {label} is {current[key]}, but the bundle was recorded on {recorded[key]}"
        for key, label in _PLATFORM.items()
        if recorded.get(key) and current.get(key) and recorded[key] != current[key]
    ]
    before = _digests(recorded)
    for service, digest in _digests(current).items():
        if before.get(service, digest) != digest:
            found.append(
                f'the program of service "{service}" differs from the recorded one '
                f"(sha256 {digest[:12]}, was {before[service][:12]})"
            )
    images = recorded.get("images")
    for image, digest in current.get("images", {}).items():
        if isinstance(images, dict) and images.get(image, digest) != digest:
            found.append(
                f'the image "{image}" differs from the recorded one '
                f"({digest[:19]}, was {str(images[image])[:19]})"
            )
    return found


def describe_program(path: Path) -> dict[str, str]:
    try:
        with path.open("rb") as file:
            return {"path": str(path), "sha256": hashlib.file_digest(file, "sha256").hexdigest()}
    except OSError:
        # A program can be executable without being readable.
        return {"path": str(path)}


def _digests(environment: dict[str, Any]) -> dict[str, str]:
    programs = environment.get("programs")
    if not isinstance(programs, dict):
        return {}
    return {
        service: str(program["sha256"])
        for service, program in programs.items()
        if isinstance(program, dict) and "sha256" in program
    }
