"""Who a container's service runs as, by the rules of `docker run --user`."""

import io
import tarfile
from typing import NamedTuple

from faultbox.linux.wire import Identity
from faultbox.model.errors import LaunchError
from faultbox.targets.docker.engine import attempting, client

_LARGEST_ID = 2**31 - 1


class Account(NamedTuple):
    identity: Identity
    home: str


def account_in(container: str, user: str) -> Account:
    """The container need not have been started."""
    return resolve(user, _read(container, "/etc/passwd"), _read(container, "/etc/group"))


def resolve(user: str, passwd: str, group: str) -> Account:
    """`user` is a name or a number, and after a colon perhaps a group's."""
    name, _, group_name = user.partition(":")
    users = [row for row in _rows(passwd, 6) if _is_id(row[3])]
    groups = _rows(group, 4)
    if entry := _find(users, name or "0"):
        uid, gid, home = int(entry[2]), int(entry[3]), entry[5]
        memberships = [int(row[2]) for row in groups if entry[0] in row[3].split(",")]
    else:
        uid, gid, home, memberships = _number(name or "0", "user", "/etc/passwd"), 0, "/", []
    if group_name:
        entry = _find(groups, group_name)
        gid, memberships = _number(entry[2] if entry else group_name, "group", "/etc/group"), []
    return Account(Identity(uid, gid, tuple(dict.fromkeys([gid, *memberships]))), home or "/")


def _is_id(text: str) -> bool:
    return text.isdecimal() and len(text) <= 10 and int(text) <= _LARGEST_ID


def _rows(text: str, width: int) -> list[list[str]]:
    rows = (line.strip().split(":") + [""] * width for line in text.splitlines())
    return [row for row in rows if _is_id(row[2]) and not row[0].startswith("#")]


def _find(rows: list[list[str]], name: str) -> list[str] | None:
    return next((row for row in rows if name in (row[0], row[2])), None)


def _number(text: str, kind: str, file: str) -> int:
    if not _is_id(text):
        raise LaunchError(
            f'the image has no {kind} "{text}" in its {file}',
            'Name one that it has, or give numbers such as user="1000:1000".',
        )
    return int(text)


def _read(container: str, path: str) -> str:
    """Empty for a file that the image lacks."""
    from docker.errors import NotFound

    with attempting(f"read the image's {path}"):
        try:
            chunks, status = client().api.get_archive(container, path)
            if target := (status or {}).get("linkTarget"):
                b"".join(chunks)
                chunks, _ = client().api.get_archive(container, target)
        except NotFound:
            return ""
        with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as archive:
            file = archive.extractfile(archive.getmembers()[0])
            return file.read().decode("utf-8-sig", errors="replace") if file else ""
