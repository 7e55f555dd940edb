"""Reads a Compose file, and checks the shape of what is taken from it."""

import os
import re
import shlex
from pathlib import Path
from typing import Any

import yaml

from faultbox.model.errors import UsageError
from faultbox.model.yaml_loading import LenientLoader, load_yaml
from faultbox.starter.literals import is_plain, is_secret
from faultbox.starter.variables import Variables, read_text

_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
_MOST_VALUES = 200_000
_IN_URL = re.compile(r"://[^/@\s]*:\$[^@\s]*@")


class _TextLoader(LenientLoader):
    """YAML 1.1 would read the ports 22:22 as a number, and the value `no` as false."""

    yaml_implicit_resolvers = {
        first: [(tag, form) for tag, form in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


class Section:
    """A mapping that knows which of its keys were asked for."""

    def __init__(self, name: str, content: object) -> None:
        if not isinstance(content, dict):
            raise UsageError(f"{name} must be a mapping", "Check its indentation.")
        self.name, self.content = name, content
        self._asked: set[str] = set()

    def get(self, key: str, *kinds: type) -> Any:
        self._asked.add(key)
        value = self.content.get(key)
        if value is not None and not isinstance(value, kinds):
            words: dict[type, str] = {str: "text", list: "a list", dict: "a mapping"}
            expected = " or ".join(words[kind] for kind in kinds)
            raise UsageError(f"{self.name}: {key} must be {expected}", "Check its indentation.")
        return value

    def text(self, key: str) -> str:
        return self.get(key, str) or ""

    def entries(self, key: str) -> list["str | Section"]:
        """A list whose items have a short syntax and a long one."""
        value = self.get(key, list, str) or []
        items = [value] if isinstance(value, str) else value
        return [x if isinstance(x, str) else Section(f"{self.name}: {key}", x) for x in items]

    def words(self, key: str) -> list[str]:
        value = self.get(key, list, str) or []
        try:
            return shlex.split(value) if isinstance(value, str) else self._texts(key, value)
        except ValueError as error:
            raise UsageError(f"{self.name}: {key}: {error}", "Write it as a list.") from None

    def pairs(self, key: str) -> dict[str, str | None]:
        """A mapping, or a list of NAME=value."""
        value = self.get(key, list, dict) or {}
        if isinstance(value, dict):
            self._texts(key, [item for item in value.values() if item is not None])
            return value
        split = (item.partition("=") for item in self._texts(key, value))
        return {name: text if equals else None for name, equals, text in split}

    def names(self, key: str) -> dict[str, "Section"]:
        """A list of names, or a mapping from each to its options."""
        value = self.get(key, list, dict) or {}
        named = value if isinstance(value, dict) else dict.fromkeys(self._texts(key, value))
        return {x: Section(f"{self.name}: {key}: {x}", more or {}) for x, more in named.items()}

    def unasked(self) -> list[str]:
        return [key for key in self.content if key not in self._asked and key[:2] != "x-"]

    def _texts(self, key: str, items: list[Any]) -> list[str]:
        if not all(isinstance(item, str) for item in items):
            raise UsageError(f"{self.name}: each value of {key} must be text", "Put it in quotes.")
        return items


class ComposeFile:
    """`place` is the file or its folder."""

    def __init__(self, place: Path, notes: list[str]) -> None:
        self.path = _find(place) if place.is_dir() else place
        self.folder = self.path.absolute().parent
        self.variables = Variables(os.environ, self.folder / ".env", notes)
        self._values = 0
        try:
            document = load_yaml(read_text(self.path), _TextLoader)
            if not isinstance(document, dict) or not document.get("services"):
                raise UsageError(f"{self.path} has no services", "Name a Compose file.")
            top = Section(str(self.path), self._expanded(document, ""))
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            where = f"{self.path}:{mark.line + 1}" if mark else self.path
            problem = getattr(error, "problem", error)
            raise UsageError(f"{where}: {problem}", "Correct the YAML.") from None
        except RecursionError:
            raise UsageError(f"{self.path} nests too deeply, or holds itself") from None
        self.project = top.text("name") or re.sub(r"[^a-z0-9_-]", "", self.folder.name.lower())
        services = top.get("services", dict).items()
        self.services = {name: Section(name, content) for name, content in services}
        if "include" in top.content:
            notes.append("the files under include are not read")
        for other in sorted(self.folder.glob("*compose.override.y*ml")):
            notes.append(f"{other.name} is not read")

    def _expanded(self, value: object, key: str) -> Any:
        self._values += 1
        if self._values > _MOST_VALUES:
            raise UsageError(f"{self.path} has over {_MOST_VALUES} values, counting its aliases")
        if isinstance(value, dict):
            return {_text(name): self._expanded(item, str(name)) for name, item in value.items()}
        if isinstance(value, list):
            return [self._expanded(item, key) for item in value]
        if value is None:
            return None
        text = _text(value)
        name = text.partition("=")[0] if key == "environment" else key
        return self.variables.expand(text, hide=is_secret(name) or bool(_IN_URL.search(text)))


def _text(value: object) -> str:
    if not is_plain(text := str(value)):
        raise UsageError("the Compose file has a NUL character in a name or value", "Remove it.")
    return text


def _find(folder: Path) -> Path:
    for name in _NAMES:
        if (folder / name).exists():
            return folder / name
    raise UsageError(
        f"there is no Compose file in {folder.absolute()}", "Name it: init --from-compose FILE."
    )
