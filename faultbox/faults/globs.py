"""Path globs. A property test holds this equal to the shim's glob.c."""

import os
import re
from collections.abc import Callable
from functools import lru_cache

from faultbox.model.services import DATA_DIR_PLACEHOLDER

# Without these the loader and language runtimes die before the service's own code sees a fault.
SPARED = (
    b"/lib*/**",
    b"/usr/lib*/**",
    b"/proc/**",
    b"/sys/**",
    b"/dev/**",
    b"/etc/ld.so.*",
    b"anon_inode:[eventfd]",
)
SOCKETS = b"socket:*"

_TOKEN = re.compile(rb"\*{2,}/|\*+|\\.|.", re.DOTALL)


def anchor(glob: str, cwd: str, data_dir: str) -> bytes:
    """A glob as the user wrote it, turned into one over whole absolute paths."""
    glob = glob.replace(DATA_DIR_PLACEHOLDER, _escape(data_dir))
    if glob.endswith("/"):
        glob += "**"
    if glob.startswith(("./", "../")):
        glob = os.path.normpath(os.path.join(_escape(cwd), glob))
    return os.fsencode(glob if glob.startswith(("/", "**/")) else f"**/{glob}")


def below(folder: str) -> bytes:
    return os.fsencode(f"{_escape(folder)}/**")


def through_links(glob: bytes, real_path: Callable[[str], str]) -> bytes:
    """The glob with the links in its leading plain folders resolved, as descriptors show them."""
    plain = re.match(rb"(?:/[^/*?\\]+)*(?=/|$)", glob)
    if not plain or not plain[0]:
        return glob
    return os.fsencode(_escape(real_path(os.fsdecode(plain[0])))) + glob[plain.end() :]


def matches(glob: bytes, path: bytes) -> bool:
    return _compile(glob).fullmatch(path) is not None


def is_spared(path: bytes) -> bool:
    return any(matches(glob, path) for glob in SPARED)


def _escape(text: str) -> str:
    return re.sub(r"[*?\\]", r"\\\g<0>", text)


@lru_cache(maxsize=1024)
def _compile(glob: bytes) -> re.Pattern[bytes]:
    return re.compile(b"".join(map(_translate, _TOKEN.findall(glob))), re.DOTALL)


def _translate(token: bytes) -> bytes:
    if token == b"*":
        return rb"[^/]*"
    if token == b"?":
        return rb"[^/][\x80-\xbf]*+"
    if token.startswith(b"**"):
        return rb"(?:.*/)?" if token.endswith(b"/") else rb".*"
    return re.escape(token[-1:])
