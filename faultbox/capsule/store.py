"""A capsule's folder. Its manifest is replaced whole, under a lock, with unknown keys kept."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
import yaml

from faultbox.bundle.destination import writing
from faultbox.bundle.whole_file import replacing
from faultbox.capsule.manifest import CAPSULE_VERSION, Manifest
from faultbox.model.errors import Code, FaultboxError
from faultbox.model.yaml_loading import LenientLoader, load_yaml

MANIFEST_NAME = "capsule.yaml"
_LARGEST = 16 << 20
# What a second capture of the same failure leaves as it is.
_HISTORY = ("replays", "promotion")

Document = dict[str, Any]


class CapsuleError(FaultboxError):
    code = Code.CAPSULE_INVALID


class _Loader(LenientLoader):
    """Aliases, which can multiply, are refused."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("it uses an alias")
        return super().compose_node(parent, index)


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Unless it is escaped, U+0085 is read back as a space.
        return self.represent_scalar("tag:yaml.org,2002:str", data, '"' if "\x85" in data else None)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_str)


class Capsule:
    def __init__(self, path: str | Path) -> None:
        """`path` is the manifest or its folder."""
        given = Path(path)
        is_folder = given.is_dir() or not (given.exists() or given.suffix in (".yaml", ".yml"))
        self.path = given / MANIFEST_NAME if is_folder else given
        self.folder = self.path.parent

    def read(self) -> Manifest:
        return self._checked(self.document())

    def document(self) -> Document:
        """Every key, known or not."""
        try:
            with self.path.open("rb") as file:
                content = file.read(_LARGEST + 1)
            if len(content) > _LARGEST:
                raise CapsuleError(
                    f"{self.path} is larger than {_LARGEST >> 20} MiB", "Shorten it."
                )
            document = load_yaml(content, _Loader)
        except OSError as error:
            fix = f"Name a {MANIFEST_NAME}, or the folder that holds one."
            raise CapsuleError(f"cannot read {self.path}: {error.strerror}", fix) from error
        except (yaml.YAMLError, RecursionError) as error:
            cause = " ".join(str(error).split())
            raise CapsuleError(f"{self.path} is not valid YAML: {cause}", "Correct it.") from error
        if not isinstance(document, dict) or "capsule_version" not in document:
            raise CapsuleError(f"{self.path} is not a capsule: it has no capsule_version")
        self._checked(document)
        return document

    def update(self, change: Callable[[Document], None]) -> None:
        with self._locked():
            document = self.document()
            change(document)
            self._write(document)

    def capture(self, captured: Document, files: dict[str, bytes | Path]) -> None:
        """Creates the capsule, or refreshes it and keeps its history. A None removes its key."""
        with writing(self.folder):
            _make_private_folder(self.folder)
        with self._locked():
            earlier = self.document() if os.path.lexists(self.path) else {}
            if earlier.get("capsule_id", captured["capsule_id"]) != captured["capsule_id"]:
                raise CapsuleError(
                    f"{self.folder} holds the capsule of another failure",
                    "Choose another folder with --output.",
                )
            for name, content in files.items():
                self._replace(self.folder / name, content)
            history = {key: earlier[key] for key in _HISTORY if key in earlier}
            self._write(_merged(earlier, captured) | history)

    def _checked(self, document: Document) -> Manifest:
        version = document["capsule_version"]
        if type(version) is not int or version != CAPSULE_VERSION:
            raise CapsuleError(
                f"{self.path} has capsule_version {version!r}, and only {CAPSULE_VERSION} is known",
                "Open it with the program that wrote it.",
            )
        try:
            return msgspec.convert(_without_nulls(document), Manifest)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise CapsuleError(f"{self.path} is invalid: {error}", "Correct it.") from error

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """The folder is what is locked, since the manifest is replaced."""
        if not self.folder.is_dir():
            self.document()
        with writing(self.path):
            folder = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)

    def _write(self, document: Document) -> None:
        self._checked(document)
        text = yaml.dump(document, None, _Dumper, sort_keys=False, allow_unicode=True, width=1000)
        self._replace(self.path, text.encode())

    def _replace(self, path: Path, content: bytes | Path) -> None:
        with writing(path):
            _make_private_folder(path.parent)
            with replacing(path, 0o600) as file:
                if isinstance(content, Path):
                    with content.open("rb") as source:
                        shutil.copyfileobj(source, file)
                else:
                    file.write(content)


def timestamp() -> str:
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"


def _make_private_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_private_folder(folder.parent)
        folder.mkdir(0o700, exist_ok=True)


def _merged(earlier: Document, later: Document) -> Document:
    merged = dict(earlier)
    for key, value in later.items():
        both = isinstance(value, dict) and isinstance(earlier.get(key), dict)
        merged[key] = _merged(earlier[key], value) if both else value
    return {key: value for key, value in merged.items() if key not in later or value is not None}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
