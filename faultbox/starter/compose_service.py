"""One Compose service as a container's keywords."""

import os
import re
from pathlib import Path
from typing import Any

from faultbox.model.errors import UsageError
from faultbox.starter.compose_file import ComposeFile, Section
from faultbox.starter.draft import relative
from faultbox.starter.literals import from_environment, is_plain, is_secret
from faultbox.starter.variables import read_text


class Conversion:
    """`folder` is the spec's."""

    def __init__(self, file: ComposeFile, service: Section, folder: Path, notes: list[str]) -> None:
        self._file, self._service, self._folder, self._notes = file, service, folder, notes
        build = service.get("build", str, dict)
        options = {"context": build} if isinstance(build, str) else build or {}
        self._build = Section(f"{service.name}: build", options)
        self._context = file.folder / self._build.text("context")
        self._recipe = self._context / (self._build.text("dockerfile") or "Dockerfile")
        self.dockerfile = read_text(self._recipe) if build and os.path.isfile(self._recipe) else ""

    def keywords(self) -> dict[str, Any]:
        service = self._service
        return self._source() | {
            "args": self._args(),
            "cwd": service.text("working_dir"),
            "user": service.text("user"),
            "volumes": self._volumes(),
        }

    def environment(self, secrets: dict[str, str]) -> dict[str, str]:
        """`secrets` has the values of the variables that other services read already."""
        service, variables = self._service, self._file.variables
        outside: dict[str, str] = {}
        for entry in service.entries("env_file"):
            path = self._file.folder / (entry if isinstance(entry, str) else entry.text("path"))
            if isinstance(entry, str) or entry.text("required") != "false" or os.path.exists(path):
                outside |= variables.env_file(path)
        env: dict[str, str] = {}
        for name, value in service.pairs("environment").items():
            outside.pop(name, None)
            if value is None and name in variables.values:
                outside[name] = variables.values[name]
            elif value is None:
                self._note(f"{name} has no value, and is left out")
            elif value and is_plain(value) and is_secret(name, value):
                env[name] = from_environment(self._own(name), value)
            else:
                env[name] = value
        for name, value in outside.items():
            if value and is_secret(name, value):
                is_free = secrets.setdefault(name, value) == value
                value = from_environment(name if is_free else self._own(name))
            env[name] = value
        return env

    def _own(self, name: str) -> str:
        return re.sub(r"\W", "_", f"{self._service.name}_{name}").upper()

    def _note(self, text: str) -> None:
        self._notes.append(f"{self._service.name}: {text}")

    def _source(self) -> dict[str, str]:
        service, image = self._service, self._service.text("image")
        if not self._build.content:
            if not image:
                raise UsageError(
                    f"{service.name} has neither image nor build",
                    'If it uses extends, convert the output of "docker compose config".',
                )
            return {"image": image}
        defaults = dict(re.findall(r"(?im)^\s*ARG\s+(\w+)=(\S*)", self.dockerfile))
        changed = self._build.pairs("args").items() - defaults.items()
        is_usual = self.dockerfile and self._recipe == self._context / "Dockerfile"
        if is_usual and not changed and not self._build.unasked():
            return {"build": relative(self._context, self._folder)}
        image = image or f"{self._file.project}-{service.name}"
        self._note(f'build= cannot build it, so make {image} first, with "docker compose build"')
        return {"image": image}

    def _args(self) -> list[str]:
        entrypoint = self._service.words("entrypoint")
        if entrypoint and entrypoint[0].endswith("faultbox-shim") and "--" in entrypoint:
            entrypoint = entrypoint[entrypoint.index("--") + 1 :]
        if self._service.get("entrypoint", str, list) is not None:
            self._note("its entrypoint became args, so an ENTRYPOINT of the image still runs first")
        return entrypoint + self._service.words("command")

    def _volumes(self) -> dict[str, str]:
        volumes: dict[str, str] = {}
        for entry in self._service.entries("volumes"):
            if isinstance(entry, str):
                source, target, mode = (
                    [*entry.split(":"), ""][:3] if ":" in entry else ("", entry, "")
                )
                is_path, read_only = source.startswith((".", "/", "~")), "ro" in mode.split(",")
            else:
                source, target = entry.text("source"), entry.text("target")
                is_path = entry.text("type") == "bind"
                read_only = entry.text("read_only").lower() == "true"
            # Unlike Path's methods, these take any text for a path.
            path = self._file.folder / os.path.expanduser(source)
            host = str(path) if os.path.exists(path) else ""
            if host and not source.startswith(("/", "~")):
                host = relative(path, self._folder)
            if not is_path:
                self._note(f"the volume at {target} is left out, so that each test starts afresh")
            elif not host or host in volumes:
                self._note(f"{target} is left out: {source} does not exist, or is mounted twice")
            else:
                volumes[host] = f"{target}:ro" if read_only else target
                if not read_only:
                    self._note(f"tests can change what is in {source}")
        return volumes
