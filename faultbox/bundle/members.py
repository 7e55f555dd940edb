"""What a bundle may contain: plain files and folders, under names that stay inside it."""

import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import msgspec

from faultbox.bundle import limits
from faultbox.model.errors import BundleError


class Member(msgspec.Struct, frozen=True):
    name: str
    size: int
    mode: int
    is_folder: bool = False


def unsafe(bundle: Path, why: str) -> BundleError:
    return BundleError(
        f"{bundle} is refused: {why}", "Faultbox writes no such bundle. Ask for a fresh copy."
    )


def checked_name(bundle: Path, name: str) -> str:
    """The name without any "./". Raises BundleError unless it stays inside its folder."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        raise unsafe(bundle, f"the path {name[:200]!r} leads outside the bundle")
    if is_too_long(name):
        raise unsafe(bundle, f"the path {name[:200]!r} is too long")
    return str(path)


def is_too_long(name: str) -> bool:
    depth = len(PurePosixPath(name).parts)
    return len(os.fsencode(name)) > limits.NAME_BYTES or depth > limits.NAME_DEPTH


def index(bundle: Path, members: Iterable[Member]) -> dict[str, Member]:
    """The members by name. Stops at the first one that passes a limit."""
    found: dict[str, Member] = {}
    size = 0
    for member in members:
        size += member.size
        if member.name in found:
            raise unsafe(bundle, f"it holds {member.name!r} twice")
        if size > limits.UNPACKED_BYTES:
            raise too_large(bundle)
        if len(found) >= limits.MEMBERS:
            raise past_limit(bundle, f"it has more than {limits.MEMBERS:,} members")
        found[member.name] = member
    return found


def too_large(bundle: Path) -> BundleError:
    return past_limit(bundle, f"it unpacks to more than {limits.UNPACKED_BYTES >> 30} GiB")


def past_limit(bundle: Path, why: str) -> BundleError:
    return BundleError(
        f"{bundle} is refused: {why}", "Run fewer tests at a time, with --test or --shard."
    )
