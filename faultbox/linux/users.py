"""Who a service runs as."""

import grp
import os
import pwd

from faultbox.linux.wire import Identity
from faultbox.model.errors import LaunchError


def identity_of(user: str | None) -> Identity | None:
    """From "name", "uid", "name:group" or "uid:gid". None when nothing has to change."""
    if user is None:
        return None
    name, _, group = user.partition(":")
    try:
        identity = _account(name)
        if group:
            gid = int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
            identity = Identity(identity.uid, gid, (gid,))
    except KeyError:
        raise LaunchError(
            f'user="{user}" names no user or group on this machine',
            'Create it, or give numbers such as user="1000:1000".',
        ) from None
    if os.geteuid() == 0:
        return identity
    if (identity.uid, identity.gid) == (os.geteuid(), os.getegid()):
        return None
    raise LaunchError(f'user="{user}" needs root', "Run Faultbox as root, or remove user=.")


def _account(name: str) -> Identity:
    try:
        entry = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    except KeyError:
        if not name.isdecimal():
            raise
        return Identity(int(name), int(name))
    return Identity(entry.pw_uid, entry.pw_gid, tuple(os.getgrouplist(entry.pw_name, entry.pw_gid)))
